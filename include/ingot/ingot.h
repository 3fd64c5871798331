/* Loads and runs a compiled model. Link libingot_runtime; it needs nothing but the GPU's driver.
 * Any thread may call any function. A model's calls take turns. */
#ifndef INGOT_INGOT_H
#define INGOT_INGOT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It rises with each release that adds to this header. Nothing is ever changed or taken away. */
#define INGOT_API_VERSION 2

typedef enum ingot_status {
  INGOT_OK = 0,
  INGOT_ERROR_COMPILE = 1,
  INGOT_ERROR_INPUT = 2,   /* a call's tensors do not fit the model */
  INGOT_ERROR_WEIGHT = 3,  /* weights are unset, unknown or of the wrong shape */
  INGOT_ERROR_FILE = 4,    /* a file cannot be read */
  INGOT_ERROR_DEVICE = 5,  /* the GPU or its driver is missing or failed, or memory ran out */
  INGOT_ERROR_INTERNAL = 6 /* a fault of Ingot's own */
} ingot_status;

typedef enum ingot_dtype {
  INGOT_BOOL = 0,
  INGOT_UINT8 = 1,
  INGOT_INT8 = 2,
  INGOT_INT16 = 3,
  INGOT_INT32 = 4,
  INGOT_INT64 = 5,
  INGOT_FLOAT16 = 6,
  INGOT_BFLOAT16 = 7,
  INGOT_FLOAT32 = 8,
  INGOT_FLOAT64 = 9,
  INGOT_FLOAT8_E4M3FN = 10
} ingot_dtype;

typedef enum ingot_memory {
  INGOT_HOST = 0,
  INGOT_DEVICE = 1 /* the model's GPU */
} ingot_memory;

/* A tensor in memory that the caller owns. */
typedef struct ingot_tensor {
  void* data;
  ingot_memory memory;
  ingot_dtype dtype;
  size_t rank;
  const int64_t* shape;
  const int64_t* strides; /* in elements; NULL for row-major */
} ingot_tensor;

/* An input, output or weight. The model owns it, and later versions may add members at its end. */
typedef struct ingot_port {
  const char* name;
  ingot_dtype dtype;
  size_t rank;
  const int64_t* min_shape; /* inclusive bounds on each dimension */
  const int64_t* max_shape;
} ingot_port;

/* Bytes of device memory, at the largest shape. The model owns it, and later versions may add members. */
typedef struct ingot_memory_needs {
  int64_t weights; /* shared by all contexts */
  int64_t arena;   /* for each context */
  int64_t scratch; /* only while weights are set; an update takes up to `weights` more */
  int64_t state;   /* for each context; since version 2 */
} ingot_memory_needs;

/* A source of device memory in place of the driver. Any thread that uses the model may call it, until the
 * last of its contexts is freed. */
typedef struct ingot_allocator {
  /* Returns memory on the model's device that is aligned to 256 bytes and idle, or NULL if there is none. */
  void* (*allocate)(void* user, size_t bytes);
  /* The device has finished with the memory by then. */
  void (*release)(void* user, void* memory, size_t bytes);
  void* user;
} ingot_allocator;

typedef struct ingot_tokens {
  const int64_t* ids;
  size_t count;
} ingot_tokens;

/* How to generate. The members have the names and meanings of transformers' GenerationConfig. */
typedef struct ingot_generation {
  int64_t max_new_tokens; /* 0 leaves it to max_length */
  int64_t max_length;     /* with the decoder's prompt; 0 stops after 20 new tokens */
  int64_t min_new_tokens, min_length;
  int do_sample;
  double temperature, top_p, repetition_penalty;
  int64_t top_k; /* 0 for all */
  uint64_t seed;
  ingot_tokens eos_token_id, suppress_tokens, begin_suppress_tokens, forced_eos_token_id;
  int64_t pad_token_id, forced_bos_token_id, decoder_start_token_id; /* -1 for none */
  /* Settings of the model that only transformers' loop has, such as "num_beams". Generating is refused until
   * the caller has set this to NULL. */
  const char* lacking;
} ingot_generation;

/* Tokens and masks are int64 [batch, length] on the host. A mask is 0 at padding, which a decoder needs on
 * the left. All but `input` may be NULL. */
typedef struct ingot_prompt {
  const ingot_tensor* input; /* tokens, or what the encoder takes, such as audio features */
  const ingot_tensor* mask;
  const ingot_tensor* decoder_input; /* of an encoder-decoder; by default decoder_start_token_id */
  const ingot_tensor* decoder_mask;
} ingot_prompt;

/* Gets each step's token for every sequence, or the padding for one that has ended. Returns 0 to stop. */
typedef int (*ingot_token_callback)(void* user, const int64_t* tokens, size_t batch);

typedef struct ingot_model ingot_model;

const char* ingot_version(void);
/* The library's INGOT_API_VERSION. A program needs at least that of the header which it was built with. */
int ingot_api_version(void);
/* The message of this thread's latest failure. It is valid until its next one. */
const char* ingot_last_error(void);
/* Bytes in one element; 0 if there is no such type. */
size_t ingot_dtype_size(ingot_dtype dtype);

/* `device` is "cuda:N", "hip:N", "cpu" or "emulator"; NULL takes the first that fits the file. */
ingot_status ingot_load(const char* path, const char* device, ingot_model** model);
/* The same, with all device memory from the allocator. A file for the CPU does not use it. */
ingot_status ingot_load_with_allocator(const char* path, const char* device, const ingot_allocator* allocator,
                                       ingot_model** model);
/* Reads a file and touches no device. The result answers questions, and cannot run. */
ingot_status ingot_describe(const char* path, ingot_model** model);
/* A model on the same kernels and weights with an arena and state of its own, whose calls can overlap the
 * other's. Free the two in any order. */
ingot_status ingot_new_context(const ingot_model* model, ingot_model** context);
/* A file may have several entry points over one set of weights and state, and a loaded model calls the first.
 * This gives a model that calls another, in the same context. Free the two in any order. */
ingot_status ingot_entry(const ingot_model* model, const char* name, ingot_model** entry);
/* NULL if the index is out of range. */
const char* ingot_entry_name(const ingot_model* model, size_t index);
/* Waits for the model's work, and prints on stderr a fault that no call has reported. NULL is allowed. */
void ingot_free(ingot_model* model);

size_t ingot_input_count(const ingot_model* model);
size_t ingot_output_count(const ingot_model* model);
/* The weights that can be set, a tied one under each of its names. */
size_t ingot_weight_count(const ingot_model* model);
/* NULL if the index is out of range. */
const ingot_port* ingot_input(const ingot_model* model, size_t index);
const ingot_port* ingot_output(const ingot_model* model, size_t index);
const ingot_port* ingot_weight(const ingot_model* model, size_t index);
const ingot_memory_needs* ingot_device_memory(const ingot_model* model);

/* Writes the shape that one output has for these inputs, whose data it does not read. */
ingot_status ingot_output_shape(const ingot_model* model, const ingot_tensor* inputs, size_t input_count,
                                size_t index, int64_t* shape);
/* Tensors are in the order of the ports. `stream` is a CUstream or hipStream_t; NULL is the default stream.
 * If all tensors are on the GPU it returns once the work is enqueued; otherwise once the work is done. */
ingot_status ingot_run(ingot_model* model, const ingot_tensor* inputs, size_t input_count,
                       const ingot_tensor* outputs, size_t output_count, void* stream);
/* Waits for every run so far, and reports a fault in any of them, such as an index out of range. */
ingot_status ingot_synchronize(ingot_model* model);
/* Gives this context's state its first values again, in the order of `stream`. */
ingot_status ingot_reset(ingot_model* model, void* stream);

/* Writes the model's own settings, to pass on or change. The model owns what they point to. */
ingot_status ingot_generation_of(const ingot_model* model, ingot_generation* generation);
/* Resets the state, and calls `callback` on this thread for each step. An encoder's input may be on the GPU,
 * and is then read after the work on `stream`. */
ingot_status ingot_generate(ingot_model* model, const ingot_prompt* prompt,
                            const ingot_generation* generation, ingot_token_callback callback, void* user,
                            void* stream);

/* Replaces some or all weights by checkpoint name with copies of host tensors, in every context. Each run
 * sees all the old weights or all the new, and a failure changes nothing. */
ingot_status ingot_set_weights(ingot_model* model, const char* const* names, const ingot_tensor* tensors,
                               size_t count);
/* The same, from a .safetensors file, or the folder or index of a sharded checkpoint. */
ingot_status ingot_set_weights_from_file(ingot_model* model, const char* path);

#ifdef __cplusplus
}
#endif

#endif /* INGOT_INGOT_H */
