/* Loads a .ingot file, runs it once on inputs full of ones at their smallest shape, and prints the outputs.
 *
 *   prefix=$(python -c 'import ingot._core as core, os; print(os.path.dirname(core.__file__))')
 *   cc run_model.c -I$prefix/include -L$prefix/lib -Wl,-rpath,$prefix/lib -lingot_runtime -o run_model
 *   ./run_model model.ingot [device]
 */
#include <ingot/ingot.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ingot_status status) {
  if (status == INGOT_OK) return;
  fprintf(stderr, "run_model: %s\n", ingot_last_error());
  exit(1);
}

static void* allocate(size_t count, size_t size) {
  void* memory = calloc(count + 1, size);
  if (memory != NULL) return memory;
  fprintf(stderr, "run_model: out of memory\n");
  exit(1);
}

static size_t count_elements(const ingot_tensor* tensor) {
  size_t count = 1;
  for (size_t axis = 0; axis < tensor->rank; ++axis) count *= (size_t)tensor->shape[axis];
  return count;
}

static ingot_tensor make_tensor(const ingot_port* port, const int64_t* shape) {
  ingot_tensor tensor = {.memory = INGOT_HOST, .dtype = port->dtype, .rank = port->rank, .shape = shape};
  tensor.data = allocate(count_elements(&tensor), ingot_dtype_size(port->dtype));
  return tensor;
}

static void fill_with_ones(const ingot_tensor* tensor) {
  for (size_t i = 0; i < count_elements(tensor); ++i) {
    switch (tensor->dtype) {
      case INGOT_FLOAT16: ((uint16_t*)tensor->data)[i] = 0x3c00; break;
      case INGOT_BFLOAT16: ((uint16_t*)tensor->data)[i] = 0x3f80; break;
      case INGOT_FLOAT32: ((float*)tensor->data)[i] = 1; break;
      case INGOT_FLOAT64: ((double*)tensor->data)[i] = 1; break;
      default: ((uint8_t*)tensor->data)[i * ingot_dtype_size(tensor->dtype)] = 1; /* little-endian */
    }
  }
}

static void print(const char* name, const ingot_tensor* tensor) {
  printf("%s [", name);
  for (size_t axis = 0; axis < tensor->rank; ++axis)
    printf("%s%" PRId64, axis > 0 ? ", " : "", tensor->shape[axis]);
  printf("]");
  for (size_t i = 0; tensor->dtype == INGOT_FLOAT32 && i < 8 && i < count_elements(tensor); ++i) {
    printf(" %g", ((const float*)tensor->data)[i]);
  }
  printf("\n");
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    fprintf(stderr, "usage: run_model model.ingot [device]\n");
    return 2;
  }
  ingot_model* model = NULL;
  check(ingot_load(argv[1], argc == 3 ? argv[2] : NULL, &model));

  const size_t input_count = ingot_input_count(model), output_count = ingot_output_count(model);
  ingot_tensor* inputs = allocate(input_count, sizeof(ingot_tensor));
  ingot_tensor* outputs = allocate(output_count, sizeof(ingot_tensor));
  for (size_t i = 0; i < input_count; ++i) {
    inputs[i] = make_tensor(ingot_input(model, i), ingot_input(model, i)->min_shape);
    fill_with_ones(&inputs[i]);
  }
  for (size_t i = 0; i < output_count; ++i) {
    int64_t* shape = allocate(ingot_output(model, i)->rank, sizeof(int64_t));
    check(ingot_output_shape(model, inputs, input_count, i, shape));
    outputs[i] = make_tensor(ingot_output(model, i), shape);
  }

  check(ingot_run(model, inputs, input_count, outputs, output_count, NULL));

  for (size_t i = 0; i < output_count; ++i) {
    print(ingot_output(model, i)->name, &outputs[i]);
    free(outputs[i].data);
    free((void*)outputs[i].shape);
  }
  for (size_t i = 0; i < input_count; ++i) free(inputs[i].data);
  free(inputs);
  free(outputs);
  ingot_free(model);
  return 0;
}
