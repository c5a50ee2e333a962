/* A C program that multiplies two matrices through the shared library. */
#include <octavo/octavo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMaxPorts = 8 };

static void check(octavo_status status) {
  if (status == OCTAVO_OK) return;
  fprintf(stderr, "%s\n", octavo_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  float x[] = {1, 2, 3, 4, 5, 6};
  float weight[] = {1, 0, -1, 2, 2, 2};
  float y[4] = {0};
  int64_t shape[] = {2, 3};
  const DLTensor matrix = {.device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  const octavo_input inputs[] = {{sizeof(octavo_input), "x", matrix, 0}, {sizeof(octavo_input), "weight", matrix, 0}};
  octavo_plan* plan = NULL;
  check(octavo_plan_create("linear", "", inputs, 2, &plan));

  DLTensor tensors[kMaxPorts];
  void* owned[kMaxPorts] = {NULL};
  const int64_t count = octavo_plan_port_count(plan, OCTAVO_FORWARD);
  if (count > kMaxPorts) return EXIT_FAILURE;
  for (int64_t index = 0; index < count; ++index) {
    octavo_port port = {.size = sizeof port};
    check(octavo_plan_port(plan, OCTAVO_FORWARD, index, &port));
    tensors[index] = port.tensor;
    if (port.role == OCTAVO_INPUT) {
      tensors[index].data = strcmp(port.name, "x") == 0 ? x : weight;
    } else if (port.role == OCTAVO_OUTPUT) {
      tensors[index].data = y;
    } else {
      tensors[index].data = owned[index] = malloc((size_t)port.tensor.shape[0]);
    }
  }
  check(octavo_run(plan, OCTAVO_FORWARD, tensors, count, NULL));
  for (int64_t index = 0; index < count; ++index) free(owned[index]);
  octavo_plan_destroy(plan);

  printf("Octavo %s: y = [[%g, %g], [%g, %g]]\n", octavo_version(), y[0], y[1], y[2], y[3]);
  return y[0] == -2 && y[1] == 12 && y[2] == -2 && y[3] == 30 ? EXIT_SUCCESS : EXIT_FAILURE;
}
