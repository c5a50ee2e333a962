cmake_minimum_required(VERSION 3.26)

# pyproject.toml holds the version.
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(octavo VERSION ${version} LANGUAGES CXX)

string(COMPARE NOTEQUAL ${CMAKE_SYSTEM_NAME} Darwin has_toolkit)
option(OCTAVO_CUDA "Build the CUDA back end" ${has_toolkit})
option(OCTAVO_PYTHON "Build the Python extension" ON)
option(OCTAVO_JAX "Put the handlers for JAX into the Python extension" ON)
option(OCTAVO_TESTS "Build the C++ tests" OFF)
option(OCTAVO_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(OCTAVO_RACECHECK "Build slower kernels whose barriers the racecheck of compute-sanitizer can follow" OFF)
option(OCTAVO_LINE_INFO "Keep the kernels' source lines for profilers and compute-sanitizer, which enlarges the build" OFF)
# The kernels change at 8.0 (tensor-core shapes), 8.9 (the FP8 cast) and 9.0. GPUs that are not listed compile the PTX of 8.9.
set(OCTAVO_CUDA_ARCHITECTURES "75-real,80-real,89,90a,100-real,120-real" CACHE STRING "The GPU architectures to compile for")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/compilers.cmake)
include(cmake/dependencies.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp src/*.cu)
list(FILTER sources EXCLUDE REGEX "/src/bindings/(python.*|xla)\\.cpp$")
if(NOT OCTAVO_CUDA)
  list(FILTER sources EXCLUDE REGEX "/src/cuda/")
endif()

# Compiled once, for the C library, the Python extension and the tests.
add_library(octavo_objects OBJECT ${sources})
target_include_directories(octavo_objects PUBLIC include src)
target_include_directories(octavo_objects SYSTEM PUBLIC ${OCTAVO_DLPACK_INCLUDE_DIR})
target_compile_definitions(octavo_objects PUBLIC
  OCTAVO_WITH_CUDA=$<BOOL:${OCTAVO_CUDA}> OCTAVO_CUDA_MAJOR=${cuda_major} OCTAVO_VERSION="${PROJECT_VERSION}")
target_compile_definitions(octavo_objects PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:OCTAVO_RACECHECK=$<BOOL:${OCTAVO_RACECHECK}>>)
target_link_libraries(octavo_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(OCTAVO_CUDA)
  target_include_directories(octavo_objects SYSTEM PRIVATE
    ${OCTAVO_CUDNN_FRONTEND_INCLUDE_DIR} ${OCTAVO_CUDNN_INCLUDE_DIR})
  target_include_directories(octavo_objects SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(octavo_objects PUBLIC ${cuda_runtime} rt)
endif()

# Planning runs once per shape, so it is compiled for a quick build. Kernels and the run loop get every optimization.
set(planning ${sources})
list(FILTER planning INCLUDE REGEX "/src/(blocks/|catalog/|ops/|plan/(builder|options)|runtime/(compatibility|installation|libraries|search)|cuda/vendor/cudnn_attention)")
set_source_files_properties(${planning} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Og>)

# Only this file is told the architectures, so that another list recompiles no other host code.
set_property(SOURCE src/runtime/compatibility.cpp PROPERTY COMPILE_DEFINITIONS OCTAVO_CUDA_MINOR=${cuda_minor}
  OCTAVO_SASS="${cuda_sass}" OCTAVO_PTX="${cuda_ptx}")

add_library(octavo SHARED)
target_link_libraries(octavo PRIVATE octavo_objects)
target_include_directories(octavo INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(octavo SYSTEM INTERFACE $<BUILD_INTERFACE:${OCTAVO_DLPACK_INCLUDE_DIR}>)
set_target_properties(octavo PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
octavo_export_only(octavo "octavo_*")
target_link_options(octavo PRIVATE $<$<AND:$<PLATFORM_ID:Linux>,$<NOT:$<BOOL:${OCTAVO_SANITIZE}>>>:LINKER:-z,defs>)
include(cmake/install.cmake)

if(OCTAVO_PYTHON)
  Python_add_library(octavo_python MODULE USE_SABI 3.11 src/bindings/python.cpp src/bindings/python_flatten.cpp)
  target_link_libraries(octavo_python PRIVATE octavo_objects)
  target_compile_definitions(octavo_python PRIVATE OCTAVO_WITH_JAX=$<BOOL:${OCTAVO_JAX}>)
  if(OCTAVO_JAX)
    octavo_find_header(OCTAVO_XLA_INCLUDE_DIR xla/ffi/api/c_api.h jaxlib jaxlib/include)
    target_sources(octavo_python PRIVATE src/bindings/xla.cpp)
    target_include_directories(octavo_python SYSTEM PRIVATE ${OCTAVO_XLA_INCLUDE_DIR})
  endif()
  set_target_properties(octavo_python PROPERTIES OUTPUT_NAME _core SUFFIX .abi3.so)
  octavo_export_only(octavo_python PyInit__core)
  if(SKBUILD)
    install(TARGETS octavo_python LIBRARY DESTINATION octavo COMPONENT python)
  endif()
endif()

if(OCTAVO_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(OCTAVO_CUDA)
    add_subdirectory(tests/limits)
  endif()
endif()
