backplane_add_library(system
    child_process.cpp
    child_process_${system}.cpp
    console.cpp
    console_${system}.cpp
    crash_trap_${system}.cpp
    file_lock_${system}.cpp
    file_trust_${system}.cpp
    installation.cpp
    installation_${system}.cpp
    log.cpp
    progress_bar.cpp
    release.cpp
    process.cpp
    system_state_${system}.cpp
    variables_${system}.cpp
    words.cpp)
target_link_libraries(backplane_system PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(WIN32)
    backplane_add_system_sources(backplane_system job)
    target_link_libraries(backplane_system PRIVATE Backplane::plugin_api ntdll) # for win32.hpp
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
