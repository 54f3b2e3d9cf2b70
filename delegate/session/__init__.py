"""Delegate and Session, the objects that applications use, take models up to these sizes.

| What | At most |
|---|---|
| A model file | 4 GiB, and 1,048,576 tensors, operators and buffers |
| A tensor, and all the inputs or outputs of one partition | 1 GiB, and rank 16 |
| The constants that a model computes, together | 1 GiB, and 32 bytes for each that it stores |
| A tensor that a loop keeps multiplying in size | 16 MiB, if its growth would pass 1 GiB |
| A partition's working memory | 16 GiB |
| Graphs that call graphs | 16 deep |
| Loop iterations in one run | `max_loop_iterations`, 50,000 by default |
"""
