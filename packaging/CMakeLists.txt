# What is installed besides the libraries, helpers and plugins, which install themselves. Only the
# systemd unit names the prefix, so that a tree can be moved.

# Distributions give the name `host` to the DNS tool.
install(PROGRAMS "$<TARGET_FILE:host>" TYPE BIN RENAME backplane${CMAKE_EXECUTABLE_SUFFIX}
    COMPONENT runtime)

install(DIRECTORY "${PROJECT_SOURCE_DIR}/docs/" TYPE DOC COMPONENT runtime)
install(FILES "${PROJECT_SOURCE_DIR}/CHANGELOG.md" "${PROJECT_SOURCE_DIR}/LICENSE"
    TYPE DOC COMPONENT runtime)

# ---- For CMake and pkg-config ----

include(CMakePackageConfigHelpers)
set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/Backplane")
configure_package_config_file(../cmake/BackplaneConfig.cmake.in BackplaneConfig.cmake
    INSTALL_DESTINATION "${package_directory}" PATH_VARS Backplane_PLUGIN_DIR
    NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(BackplaneConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT BackplaneTargets NAMESPACE Backplane::
    DESTINATION "${package_directory}" COMPONENT development)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/BackplaneConfig.cmake"
    "${CMAKE_CURRENT_BINARY_DIR}/BackplaneConfigVersion.cmake"
    DESTINATION "${package_directory}" COMPONENT development)

file(RELATIVE_PATH INCLUDEDIR "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(RELATIVE_PATH LIBDIR "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")
cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX BASE_DIRECTORY "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig"
    OUTPUT_VARIABLE pkgconfig_to_prefix)
foreach(name backplane backplane-plugin)
    configure_file(../cmake/${name}.pc.in ${name}.pc @ONLY)
    install(FILES "${CMAKE_CURRENT_BINARY_DIR}/${name}.pc"
        DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig" COMPONENT development)
endforeach()
if(BACKPLANE_STATIC)
    configure_file(../cmake/backplane-static.pc.in backplane-static.pc @ONLY)
    install(FILES "${CMAKE_CURRENT_BINARY_DIR}/backplane-static.pc"
        DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig" COMPONENT static)
endif()

# ---- The rest has no place on Windows ----

if(WIN32)
    install(FILES config.toml TYPE DOC COMPONENT runtime)
    return()
endif()

install(FILES completions/backplane.bash RENAME backplane
    DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions" COMPONENT runtime)
install(FILES completions/backplane.fish
    DESTINATION "${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d" COMPONENT runtime)
install(FILES completions/backplane.zsh RENAME _backplane
    DESTINATION "${CMAKE_INSTALL_DATADIR}/zsh/site-functions" COMPONENT runtime)

# ---- Settings: a file that is there already is the administrator's ----

cmake_path(IS_PREFIX CMAKE_INSTALL_PREFIX "${CMAKE_INSTALL_FULL_SYSCONFDIR}" is_in_prefix)
if(is_in_prefix AND NOT IS_ABSOLUTE "${CMAKE_INSTALL_SYSCONFDIR}")
    set(settings_directory "\${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_SYSCONFDIR}/backplane")
else()
    set(settings_directory "${CMAKE_INSTALL_FULL_SYSCONFDIR}/backplane")
endif()
install(CODE "
    file(MAKE_DIRECTORY \"\$ENV{DESTDIR}${settings_directory}/config.d\")
    if(NOT EXISTS \"\$ENV{DESTDIR}${settings_directory}/config.toml\")
        file(INSTALL \"${CMAKE_CURRENT_SOURCE_DIR}/config.toml\" DESTINATION \"${settings_directory}\")
    endif()" COMPONENT runtime)

# ---- Manual pages ----

set(manual "${CMAKE_CURRENT_BINARY_DIR}/man")
configure_file(man/backplane.toml.5.in "${manual}/man5/backplane.toml.5" @ONLY)
configure_file(man/backplane.1.in backplane.1.in @ONLY)
if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
    set(host_command ${CMAKE_CROSSCOMPILING_EMULATOR} "$<TARGET_FILE:host>")
endif()
add_custom_command(OUTPUT "${manual}/man1/backplane.1"
    COMMAND "${CMAKE_COMMAND}" "-DHOST=${host_command}" -DVERSION=${PROJECT_VERSION}
        "-DTEMPLATE=${CMAKE_CURRENT_BINARY_DIR}/backplane.1.in" "-DOUTPUT=${manual}/man1"
        -P "${CMAKE_CURRENT_SOURCE_DIR}/man/FromHelp.cmake"
    DEPENDS host "$<TARGET_NAME_IF_EXISTS:backplane_serve>" man/FromHelp.cmake
        "${CMAKE_CURRENT_BINARY_DIR}/backplane.1.in"
    VERBATIM)
add_custom_target(manual ALL DEPENDS "${manual}/man1/backplane.1")
install(DIRECTORY "${manual}/" TYPE MAN COMPONENT runtime)

# ---- The server's unit ----

# It is written as it is installed, since `cmake --install --prefix` may name another prefix.
install(CODE "
    get_filename_component(prefix \"\${CMAKE_INSTALL_PREFIX}/\" ABSOLUTE)
    get_filename_component(settings_directory \"${settings_directory}\" ABSOLUTE)
    get_filename_component(program \"${CMAKE_INSTALL_BINDIR}/backplane\" ABSOLUTE BASE_DIR \"\${prefix}\")
    set(unit \"\${prefix}/lib/systemd/system/backplane.service\")
    configure_file(\"${CMAKE_CURRENT_SOURCE_DIR}/backplane.service.in\" \"\$ENV{DESTDIR}\${unit}\"
        @ONLY NO_SOURCE_PERMISSIONS)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES \"\${unit}\")" COMPONENT server)
