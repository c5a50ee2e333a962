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

/* A tensor for the port that has this role and name. A gradient has the name of what it is the gradient of. The saved
 * bytes are named "saved", and the scratch "workspace". */
typedef struct {
  size_t size;
  int32_t role; /* an octavo_role */
  const char* name;
  DLTensor tensor;
} octavo_binding;

/* Something that can be planned. The strings live as long as the library. */
typedef struct {
  size_t size;
  const char* name;
  const char* summary;
  int32_t is_block; /* a kind of block for the op "sequential", and no op of its own */
  int64_t field_count;
} octavo_op;

typedef enum { OCTAVO_FIELD_INPUT = 0, OCTAVO_FIELD_OPTION = 1, OCTAVO_FIELD_OUTPUT = 2 } octavo_field_kind;

/* One input, option or output of an op. The strings live as long as the library. */
typedef struct {
  size_t size;
  const char* name;     /* "<n>" in it stands for 0, 1, 2 and so on, and "<name>" for a block's name */
  int32_t kind;         /* an octavo_field_kind */
  int32_t required;     /* whether every plan has it */
  const char* values;   /* of an option: "flag", "integer", "number", "text", or its choices with "|" between them */
  const char* fallback; /* an option's default, or "" */
  const char* summary;
} octavo_field;

typedef enum {
  OCTAVO_WAIT = 0,           /* ends the collective that has the same `to` */
  OCTAVO_ALL_GATHER = 1,     /* `to` gets every rank's `from`, in the order of the ranks */
  OCTAVO_REDUCE_SCATTER = 2, /* `to` gets this rank's part of the sum */
  OCTAVO_ALL_REDUCE_SUM = 3, /* in place */
  OCTAVO_ALL_REDUCE_MAX = 4, /* in place, of float32 values that are not negative; compare their bits as int32 */
  OCTAVO_ALL_TO_ALL = 5,     /* part r of `from` goes to rank r */
  OCTAVO_SHIFT = 6           /* rank r sends to rank r + distance, modulo the ranks */
} octavo_collective;

/* The start of a collective, or the wait for it, which repeats its other fields. A start must order the transfer after
 * the work on `stream`, and a wait must order `stream` after the transfer. */
typedef struct {
  size_t size;
  int32_t collective; /* an octavo_collective */
  int64_t group;      /* the number that the plan's options gave it */
  int64_t distance;
  const char* dtype; /* such as "bfloat16" */
  int64_t from_bytes, to_bytes;
  void *from, *to;
  DLDevice device;
  void* stream;
} octavo_exchange;

/* Returns 0 for success. After a failure no collective may be in flight, since the pass's memory goes away. */
typedef int32_t (*octavo_exchange_function)(const octavo_exchange* exchange, void* context);

typedef struct octavo_plan octavo_plan;

OCTAVO_API const char* octavo_version(void);

/* The message of this thread's latest failure, valid until its next one. */
OCTAVO_API const char* octavo_last_error(void);

/* List the ops and the kinds of block, and the fields of the one at `op_index`. */
OCTAVO_API int64_t octavo_op_count(void);
OCTAVO_API octavo_status octavo_op_at(int64_t index, octavo_op* op);
OCTAVO_API octavo_status octavo_op_field(int64_t op_index, int64_t index, octavo_field* field);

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
 * cudaStream_t) and allocates no tensor. Only while its kernels are new to that stream may it wait for the device, as
 * CUDA loads them and builds their graph. On the CPU it returns when done. */
OCTAVO_API octavo_status octavo_run(const octavo_plan* plan, int32_t pass, const DLTensor* tensors, int64_t count,
                                    void* stream);

/* Likewise, with tensors found by role and name, in any order. One list can serve both passes: each takes what it
 * needs. A binding that neither has a port for is an error. A port without elements needs none. */
OCTAVO_API octavo_status octavo_run_named(const octavo_plan* plan, int32_t pass, const octavo_binding* bindings,
                                          int64_t count, void* stream);

/* Supplies the collectives of all plans that have a group of ranks. The library has no transport of its own: a running
 * pass calls `function` on its own thread. Null takes it away again. */
OCTAVO_API octavo_status octavo_set_exchange(octavo_exchange_function function, void* context);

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
