# Checks that BINARY exports only the symbols that match EXPORTS, and needs none of NVIDIA's libraries to load.

execute_process(COMMAND ${NM} --dynamic --defined-only ${BINARY} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "[0-9a-f]+ T ${EXPORTS}\n" "" others "${symbols}")
if(symbols STREQUAL "" OR NOT others STREQUAL "")
  message(FATAL_ERROR "${BINARY} must export ${EXPORTS} and nothing else, got:\n${symbols}")
endif()

execute_process(COMMAND ${OBJDUMP} --private-headers ${BINARY} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
if(headers MATCHES "NEEDED +(lib(cu|nv)[^\n]*)")
  message(FATAL_ERROR "${BINARY} links ${CMAKE_MATCH_1}")
endif()
