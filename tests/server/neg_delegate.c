/* An external delegate for LiteRT that takes only NEG, and adds the option "bias" to show that it ran.
   It aborts on an input of 13. The layouts are the first fields of those in LiteRT's common.h. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int size, data[]; } Ints;
typedef struct { int type; float *data; Ints *dims; float scale; int zero_point, allocation; size_t bytes; char rest[64]; } Tensor;
typedef struct { Ints *inputs, *outputs; } Node;
typedef struct { void *init, *free, *prepare, *invoke, *profiling; int code; const char *name; int version; void *rest[3]; } Registration;
typedef struct Context {
  size_t count;
  int (*plan)(struct Context *, Ints **);
  Tensor *tensors;
  void *unused[4];
  int (*node)(struct Context *, int, Node **, Registration **);
  int (*replace)(struct Context *, Registration, Ints *, void *);
} Context;
typedef struct { void *data, *prepare, *buffers[3]; int64_t flags; void *builder; } Delegate;

enum { NEG = 59 };
static float bias;

static int invoke(Context *context, Node *node) {
  Tensor *x = &context->tensors[node->inputs->data[0]], *y = &context->tensors[node->outputs->data[0]];
  if (x->data[0] == 13) abort();
  for (size_t i = 0; i < x->bytes / sizeof(float); i++) y->data[i] = bias - x->data[i];
  return 0;
}

static int claim(Context *context, Delegate *delegate) {
  Ints *plan, *taken;
  context->plan(context, &plan);
  taken = calloc(plan->size + 1, sizeof(int));
  for (int i = 0; i < plan->size; i++) {
    Node *node;
    Registration *found;
    context->node(context, plan->data[i], &node, &found);
    if (found->code == NEG) taken->data[taken->size++] = plan->data[i];
  }
  int status = context->replace(context, (Registration){.invoke = invoke, .name = "neg"}, taken, delegate);
  free(taken);
  return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void *report) {
  Delegate *delegate = calloc(1, sizeof(Delegate));
  delegate->prepare = claim;
  for (size_t i = 0; i < count; i++)
    if (!strcmp(keys[i], "bias")) bias = atof(values[i]);
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
