# A wheel is an install prefix too: its folder ingot/ holds the same lib/ and include/.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
  install(TARGETS _core DESTINATION .)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS ingot_runtime ingot_ir ingot_compiler EXPORT ingot INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS ingot_cpu ingot_emulator)
install(TARGETS ingot-nvrtc DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/ingot TYPE INCLUDE)

file(RELATIVE_PATH include_from_lib /${CMAKE_INSTALL_LIBDIR} /${CMAKE_INSTALL_INCLUDEDIR})
configure_file(cmake/ingot.pc.in ingot.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ingot.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ingot)
install(EXPORT ingot NAMESPACE ingot:: FILE ingotConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(ingotConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ingotConfigVersion.cmake DESTINATION ${package_folder})
