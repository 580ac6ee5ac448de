find_package(tomlplusplus REQUIRED)

backplane_add_library(config
    console.cpp
    console_${system}.cpp
    file_lock_${system}.cpp
    heap.cpp
    installation.cpp
    installation_${system}.cpp
    log.cpp
    progress_bar.cpp
    release.cpp
    setting_places.cpp
    setting_places_${system}.cpp
    setting_table.cpp
    setting_values.cpp
    settings.cpp
    settings_file.cpp
    words.cpp)
target_link_libraries(backplane_config PRIVATE tomlplusplus::tomlplusplus ${CMAKE_DL_LIBS})
if(WIN32)
    target_link_libraries(backplane_config PRIVATE Backplane::plugin_api) # for win32.hpp
endif()

set(layout BACKPLANE_PREFIX="${CMAKE_INSTALL_PREFIX}"
    BACKPLANE_FULL_SYSCONFDIR="${CMAKE_INSTALL_FULL_SYSCONFDIR}")
foreach(folder BINDIR LIBDIR LIBEXECDIR)
    file(RELATIVE_PATH relative "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_${folder}}")
    list(APPEND layout BACKPLANE_${folder}="${relative}")
endforeach()
set_source_files_properties(installation.cpp installation_posix.cpp PROPERTIES
    COMPILE_DEFINITIONS "${layout}")
set_source_files_properties(release.cpp PROPERTIES
    COMPILE_DEFINITIONS BACKPLANE_VERSION="${PROJECT_VERSION}")
