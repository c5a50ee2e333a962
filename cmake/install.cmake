# Installs the C library, with files for find_package and pkg-config that stay right when the prefix is moved.

include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)

# octavo.h includes DLPack's header, which few systems have in a recent version.
set(third_party ${CMAKE_INSTALL_INCLUDEDIR}/octavo/third_party)
install(TARGETS octavo EXPORT octavo INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${third_party})
install(DIRECTORY include/octavo TYPE INCLUDE)
file(REAL_PATH ${OCTAVO_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h dlpack_header)
install(FILES ${dlpack_header} DESTINATION ${third_party}/dlpack RENAME dlpack.h)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/octavo)
install(EXPORT octavo NAMESPACE octavo:: FILE octavo-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(octavo-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/octavo-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/octavo.pc.in octavo.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/octavo.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
