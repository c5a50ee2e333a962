# Holds every launch against the limits of each architecture, on a mock of its GPU.
list(TRANSFORM python_paths APPEND /nvidia/cu13/bin OUTPUT_VARIABLE hints)
find_program(OCTAVO_CUOBJDUMP cuobjdump HINTS ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/bin ${hints})
if(NOT OCTAVO_CUOBJDUMP)
  message(FATAL_ERROR "cuobjdump was not found. Run `pip install nvidia-cuda-cuobjdump`, or set OCTAVO_CUOBJDUMP.")
endif()
find_package(GTest REQUIRED)

file(GLOB generator CONFIGURE_DEPENDS ../fuzz/*.cpp)
list(FILTER generator EXCLUDE REGEX "/fuzz\\.cpp$")
# mock_gpu.cpp stands in for these files of the library, and for these functions of CUDA's runtime.
set(mocked_files "/(runtime/(device|stream)|plan/capture|cuda/vendor/(cublaslt_.*|cudnn_attention))\\.cpp\\.o$")
set(mocked_functions __cudaRegisterFunction cudaDeviceGetAttribute cudaFuncGetAttributes cudaFuncSetAttribute cudaGetDevice
                     cudaGetDriverEntryPointByVersion)
list(TRANSFORM mocked_functions PREPEND LINKER:--wrap=)

add_executable(octavo_limits limits_test.cpp mock_gpu.cpp resources.cpp ${generator}
               "$<FILTER:$<TARGET_OBJECTS:octavo_objects>,EXCLUDE,${mocked_files}>")
target_include_directories(octavo_limits PRIVATE ../fuzz ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(octavo_limits SYSTEM PRIVATE ${OCTAVO_DLPACK_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(octavo_limits PRIVATE OCTAVO_WITH_CUDA=1 OCTAVO_RESOURCES="${CMAKE_CURRENT_BINARY_DIR}/resources.txt")
target_compile_options(octavo_limits PRIVATE -O1)
target_link_options(octavo_limits PRIVATE ${mocked_functions})
target_link_libraries(octavo_limits PRIVATE GTest::gtest_main Threads::Threads ${CMAKE_DL_LIBS} ${cuda_runtime} rt)
add_custom_command(TARGET octavo_limits POST_BUILD
                   COMMAND ${OCTAVO_CUOBJDUMP} --dump-resource-usage $<TARGET_FILE:octavo_limits> > resources.txt)
add_test(NAME limits COMMAND octavo_limits --gtest_brief=1)
