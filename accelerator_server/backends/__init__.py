"""The real runtimes and compilers behind devices. Each runs in a child process."""
