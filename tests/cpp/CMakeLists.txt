enable_language(C)
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "GoogleTest was not found. Install libgtest-dev (Debian, Ubuntu), gtest-devel (Fedora), "
                      "googletest (Homebrew) or gtest (conda-forge), or set GTest_ROOT.")
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(octavo_tests ${test_sources})
target_link_libraries(octavo_tests PRIVATE octavo_objects GTest::gtest_main)
# The references are plain loops, and optimizing them further takes longer than running them.
target_compile_options(octavo_tests PRIVATE -O1)
add_test(NAME core COMMAND octavo_tests --gtest_brief=1)

add_executable(octavo_from_c from_c.c)
set_target_properties(octavo_from_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(octavo_from_c PRIVATE -Wall -Wextra -pedantic)
target_link_libraries(octavo_from_c PRIVATE octavo)
add_test(NAME from_c COMMAND octavo_from_c)

function(octavo_test_binary target exports)
  add_test(NAME binary_${target} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJDUMP=${CMAKE_OBJDUMP}
           -DBINARY=$<TARGET_FILE:${target}> -DEXPORTS=${exports} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_binary.cmake)
endfunction()
if(LINUX)
  octavo_test_binary(octavo "octavo_[a-z_]+")
  if(OCTAVO_PYTHON)
    octavo_test_binary(octavo_python PyInit__core)
  endif()
endif()

if(NOT OCTAVO_SANITIZE)
  add_test(NAME installed COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
           -DGENERATOR=${CMAKE_GENERATOR} -DMAKE=${CMAKE_MAKE_PROGRAM} -DCC=${CMAKE_C_COMPILER}
           -DCXX=${CMAKE_CXX_COMPILER} -DNVCC=${CMAKE_CUDA_COMPILER} -DLIBDIR=${CMAKE_INSTALL_LIBDIR}
           -P ${CMAKE_CURRENT_SOURCE_DIR}/check_install.cmake)
endif()
