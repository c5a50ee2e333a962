/* Octavo's C API: plan an op once, then run it on your own buffers and stream.
 *
 * Every function may be called from any thread. One that can fail returns a status, and
 * octavo_last_error() then gives the reason. Structs begin with their own size, which the caller sets, so
 * that later releases can add fields. */
#ifndef OCTAVO_OCTAVO_H_
#define OCTAVO_OCTAVO_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define OCTAVO_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  OCTAVO_OK = 0,
  OCTAVO_INVALID_ARGUMENT = 1, /* a wrong name, shape, device or option */
  OCTAVO_INVALID_DTYPE = 2,
  OCTAVO_MISALIGNED = 3,  /* a tensor's address is not a multiple of its port's alignment; nothing ran */
  OCTAVO_UNSUPPORTED = 4, /* a valid request that this build cannot serve */
  OCTAVO_UNAVAILABLE = 5, /* the driver, the device or one of NVIDIA's libraries is missing or too old */
  OCTAVO_OUT_OF_MEMORY = 6,
  OCTAVO_FAILED = 7 /* an error inside CUDA, a library or Octavo */
} octavo_status;

typedef enum { OCTAVO_FORWARD = 0, OCTAVO_BACKWARD = 1 } octavo_pass;

typedef enum {
  OCTAVO_INPUT = 0,
  OCTAVO_OUTPUT = 1,          /* written by the forward pass; the backward pass may ask for it again */
  OCTAVO_OUTPUT_GRADIENT = 2, /* read by the backward pass */
  OCTAVO_INPUT_GRADIENT = 3,  /* written by the backward pass */
  OCTAVO_SAVED = 4,           /* bytes that the forward pass writes and the backward pass reads */
  OCTAVO_WORKSPACE = 5        /* bytes of scratch, free again when the pass has run */
} octavo_role;

/* One named input. Planning reads its device, dtype, shape and strides, never its data. */
typedef struct {
  size_t size;
  const char* name;
  DLTensor tensor;
  int32_t wants_gradient;
} octavo_input;

/* One tensor that a pass takes. The strings and arrays live as long as the plan. */
typedef struct {
  size_t size;
  const char* name;
  int32_t role;      /* an octavo_role */
  int32_t written;   /* whether this pass writes to it */
  int64_t index;     /* which input or output it is, or is the gradient of; -1 for neither */
  int64_t alignment; /* in bytes, of its first element */
  DLTensor tensor;   /* its device, dtype, shape and strides; data is null */
} octavo_port;

/* One kernel or library call of a pass. The strings live as long as the plan. */
typedef struct {
  size_t size;
  const char* name;
  const char* implementation;
  const char* refusal; /* why a faster implementation was not used, or "" */
} octavo_step;

typedef struct octavo_plan octavo_plan;

OCTAVO_API const char* octavo_version(void);

/* The message of this thread's latest failure, valid until its next one. */
OCTAVO_API const char* octavo_last_error(void);

/* Plans `op`, forward and backward, for the device that holds the inputs. `options` is a space-separated list
 * of key=value. Plans are cached, and one plan may run on several threads and streams at once. */
OCTAVO_API octavo_status octavo_plan_create(const char* op, const char* options, const octavo_input* inputs,
                                            int64_t count, octavo_plan** plan);
OCTAVO_API void octavo_plan_destroy(octavo_plan* plan);

/* The counts are 0 for a null plan or an unknown pass. */
OCTAVO_API int64_t octavo_plan_port_count(const octavo_plan* plan, int32_t pass);
OCTAVO_API octavo_status octavo_plan_port(const octavo_plan* plan, int32_t pass, int64_t index, octavo_port* port);
OCTAVO_API int64_t octavo_plan_step_count(const octavo_plan* plan, int32_t pass);
OCTAVO_API octavo_status octavo_plan_step(const octavo_plan* plan, int32_t pass, int64_t index, octavo_step* step);

/* Runs one pass on one tensor per port, in the ports' order. On CUDA it only queues work on `stream` (a
 * cudaStream_t): it allocates no tensor and never synchronizes. On the CPU it returns when done. */
OCTAVO_API octavo_status octavo_run(const octavo_plan* plan, int32_t pass, const DLTensor* tensors, int64_t count,
                                    void* stream);

/* Sets how many threads the CPU back end uses. The default is one per available core. Results do not depend on it. */
OCTAVO_API octavo_status octavo_set_threads(int32_t count);

/* Adds a folder in which pip may have put NVIDIA's wheels, such as site-packages. Call it before the first plan. */
OCTAVO_API octavo_status octavo_add_package_folder(const char* folder);

/* Plans for every newer GPU as for one of this compute capability (80 for 8.0), to try an older GPU's paths. It fails
 * once a GPU has been used. */
OCTAVO_API octavo_status octavo_limit_capability(int32_t capability);

/* Describes the build, the driver, the GPUs and NVIDIA's libraries, which it loads, as JSON. What is missing or too
 * old is part of the description, not a failure. The text is valid until this thread's next call of this function. */
OCTAVO_API octavo_status octavo_describe(const char** json);

#ifdef __cplusplus
}
#endif

#endif /* OCTAVO_OCTAVO_H_ */
