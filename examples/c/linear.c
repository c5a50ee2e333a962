/* An FP8 linear layer, forward and backward, compared with plain loops.
 *
 *   cc linear.c $(pkg-config --cflags --libs octavo) -lm
 *
 * It runs on the CPU. For a GPU, set the device to {kDLCUDA, 0}, pass memory from cudaMalloc, and pass a stream. */
#include <math.h>
#include <octavo/octavo.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRows = 50, kIn = 100, kOut = 37, kAlignment = 256 };

static _Alignas(kAlignment) float x[kRows][kIn], weight[kOut][kIn], y[kRows][kOut];
static _Alignas(kAlignment) float dx[kRows][kIn], dweight[kOut][kIn], dy[kRows][kOut];

static void check(octavo_status status) {
  if (status == OCTAVO_OK) return;
  fprintf(stderr, "%s\n", octavo_last_error());
  exit(EXIT_FAILURE);
}

static void* allocate(size_t bytes) {
  void* memory = aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  if (memory == NULL) abort();
  return memory;
}

/* Gives each port its memory, and runs the pass. The forward pass allocates `saved`, and the backward pass reads it. */
static void run(const octavo_plan* plan, octavo_pass pass, void** saved) {
  const int64_t count = octavo_plan_port_count(plan, pass);
  DLTensor* tensors = allocate((size_t)count * sizeof *tensors);
  void* workspace = NULL;
  for (int64_t index = 0; index < count; ++index) {
    octavo_port port = {.size = sizeof port};
    check(octavo_plan_port(plan, pass, index, &port));
    const size_t bytes = (size_t)port.tensor.shape[0]; /* of the two ports that are plain bytes */
    if (port.role == OCTAVO_SAVED && pass == OCTAVO_FORWARD) *saved = allocate(bytes);
    if (port.role == OCTAVO_WORKSPACE) workspace = allocate(bytes);
    void* const by_role[] = {[OCTAVO_INPUT] = port.index == 0 ? x : weight,
                             [OCTAVO_OUTPUT] = y,
                             [OCTAVO_OUTPUT_GRADIENT] = dy,
                             [OCTAVO_INPUT_GRADIENT] = port.index == 0 ? dx : dweight,
                             [OCTAVO_SAVED] = *saved,
                             [OCTAVO_WORKSPACE] = workspace};
    tensors[index] = port.tensor;
    tensors[index].data = by_role[port.role];
  }
  check(octavo_run(plan, pass, tensors, count, NULL));
  free(workspace);
  free(tensors);
}

static void randomize(int rows, int columns, float matrix[rows][columns]) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) matrix[row][column] = (float)rand() / (float)RAND_MAX - 0.5F;
  }
}

/* Whether the relative error is that of FP8: a few percent. */
static int report(const char* name, int rows, int columns, float actual[rows][columns], float exact[rows][columns]) {
  double difference = 0, size = 0;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      difference += pow(actual[row][column] - exact[row][column], 2);
      size += pow(exact[row][column], 2);
    }
  }
  const double error = sqrt(difference / size);
  printf("%-8s relative error %.3f\n", name, error);
  return error > 0.005 && error < 0.1;
}

int main(void) {
  randomize(kRows, kIn, x);
  randomize(kOut, kIn, weight);
  randomize(kRows, kOut, dy);

  int64_t x_shape[] = {kRows, kIn}, weight_shape[] = {kOut, kIn};
  const DLTensor matrix = {.device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}};
  octavo_input inputs[] = {{.size = sizeof(octavo_input), .name = "x", .tensor = matrix, .wants_gradient = 1},
                           {.size = sizeof(octavo_input), .name = "weight", .tensor = matrix, .wants_gradient = 1}};
  inputs[0].tensor.shape = x_shape;
  inputs[1].tensor.shape = weight_shape;

  octavo_plan* plan = NULL;
  check(octavo_plan_create("linear", "input.format=e4m3 weight.format=e4m3 gradient.format=e5m2", inputs, 2, &plan));
  void* saved = NULL;
  run(plan, OCTAVO_FORWARD, &saved);
  run(plan, OCTAVO_BACKWARD, &saved);
  free(saved);
  octavo_plan_destroy(plan);

  static float exact_y[kRows][kOut], exact_dx[kRows][kIn], exact_dweight[kOut][kIn];
  for (int row = 0; row < kRows; ++row) {
    for (int out = 0; out < kOut; ++out) {
      for (int in = 0; in < kIn; ++in) {
        exact_y[row][out] += x[row][in] * weight[out][in];
        exact_dx[row][in] += dy[row][out] * weight[out][in];
        exact_dweight[out][in] += dy[row][out] * x[row][in];
      }
    }
  }
  printf("Octavo %s\n", octavo_version());
  int good = report("y", kRows, kOut, y, exact_y);
  good &= report("dx", kRows, kIn, dx, exact_dx);
  good &= report("dweight", kOut, kIn, dweight, exact_dweight);
  return good ? EXIT_SUCCESS : EXIT_FAILURE;
}
