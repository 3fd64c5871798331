cmake_minimum_required(VERSION 3.25)
project(ingot VERSION 0.1.0 LANGUAGES C CXX)

option(INGOT_PYTHON "Build the Python module, which needs nanobind" OFF)
option(INGOT_TESTS "Build the tests" OFF)
set(INGOT_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")
option(CMAKE_UNITY_BUILD "Compile each folder as one unit: much quicker from scratch, slower after an edit" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)  # GCC 12 sees overlaps in every std::string sum
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)  # in a unit, it takes every file for a header

if(INGOT_SANITIZE)
  add_compile_options(-fsanitize=${INGOT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${INGOT_SANITIZE})
endif()

find_package(Threads REQUIRED)
include(cmake/dependencies.cmake)
include(cmake/embed.cmake)

# ingot_library(name folder...): the shared library ingot_<name>, of every source under those folders.
# Each folder named is one unit of a unity build, with all of its subfolders that are not named after it.
# The libraries find each other wherever their common folder is moved.
function(ingot_library name)
  add_library(ingot_${name} SHARED)
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    target_sources(ingot_${name} PRIVATE ${sources})
    string(MAKE_C_IDENTIFIER ${folder} unit)
    set_property(SOURCE ${sources} PROPERTY UNITY_GROUP ${unit})
  endforeach()
  add_library(ingot::${name} ALIAS ingot_${name})
  set_target_properties(ingot_${name} PROPERTIES
    UNITY_BUILD_MODE GROUP EXPORT_NAME ${name} INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
  target_include_directories(ingot_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_options(ingot_${name} PRIVATE -fno-semantic-interposition)
  target_link_libraries(ingot_${name} PRIVATE ingot_internal Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

# What code inside the project compiles against.
add_library(ingot_internal INTERFACE)
target_include_directories(ingot_internal INTERFACE src kernels)  # the compiler includes the .h files of kernels/
target_include_directories(ingot_internal SYSTEM INTERFACE ${INGOT_FMT} ${INGOT_JSON})

ingot_library(runtime src/base src/target src/plan src/gpu src/runtime)
target_compile_features(ingot_runtime PUBLIC cxx_std_20)
target_include_directories(ingot_runtime SYSTEM PRIVATE ${INGOT_CUDA} ${INGOT_NVTX})
set_property(SOURCE src/runtime/c_api.cpp PROPERTY COMPILE_DEFINITIONS INGOT_VERSION="${PROJECT_VERSION}")

ingot_library(ir src/ir)
target_link_libraries(ingot_ir PUBLIC ingot_runtime)

# The runtime opens the next two on demand, so that a program that only runs GPU files needs neither.
ingot_library(cpu src/reference)
target_include_directories(ingot_cpu SYSTEM PRIVATE ${INGOT_EIGEN})
target_link_libraries(ingot_cpu PUBLIC ingot_ir)

ingot_library(emulator emulator/src)
target_link_libraries(ingot_emulator PUBLIC ingot_runtime)
# It switches stacks behind the sanitizers' back, and defines ThreadSanitizer's hooks itself.
target_compile_options(ingot_emulator PRIVATE -fno-sanitize=all)
ingot_embed(ingot_emulator emulator/include ingot::emulator embedded_headers)

ingot_library(compiler src/import src/import/aten src/import/composites src/import/onnx
  src/passes src/analysis src/codegen src/tune src/compiler)
target_link_libraries(ingot_compiler PUBLIC ingot_ir)
ingot_embed(ingot_compiler kernels ingot::codegen kernel_headers)
ingot_embed(ingot_compiler src/tune/tables ingot::tune embedded_tables)

# The compiler looks for it beside the runtime library.
add_executable(ingot-nvrtc src/helper/nvrtc.cpp)
target_link_libraries(ingot-nvrtc PRIVATE ingot_internal ingot_compiler)
set_target_properties(ingot-nvrtc PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)

# A compile spends its time in NVRTC, so optimising these two any further would only slow their own build.
target_compile_options(ingot_ir PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(ingot_compiler PRIVATE $<$<CONFIG:Release>:-O1>)

if(INGOT_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)
if(INGOT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
