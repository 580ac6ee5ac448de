# backplane_add_plugin(<name> <source>...) makes <name>.so, or <name>.dll, which exports its entry
# point alone.
function(backplane_add_plugin name)
    add_library(${name} MODULE ${ARGN})
    target_link_libraries(${name} PRIVATE Backplane::plugin_api)
    set_target_properties(${name} PROPERTIES
        PREFIX ""
        C_VISIBILITY_PRESET hidden
        CXX_VISIBILITY_PRESET hidden
        VISIBILITY_INLINES_HIDDEN ON)
    if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
        # Hidden visibility alone still exports the standard library's templates.
        target_link_options(${name} PRIVATE
            "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map")
    elseif(MINGW)
        # The compiler's own DLLs are nowhere that the host would look.
        target_link_options(${name} PRIVATE -static LINKER:--exclude-all-symbols)
    endif()
endfunction()

# backplane_add_system_sources(<target> <name>...) adds <name>_windows.cpp or <name>_posix.cpp.
function(backplane_add_system_sources target)
    if(WIN32)
        list(TRANSFORM ARGN APPEND _windows.cpp)
        # The macros of <windows.h> must reach no other file.
        set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    else()
        list(TRANSFORM ARGN APPEND _posix.cpp)
    endif()
    target_sources(${target} PRIVATE ${ARGN})
endfunction()

# backplane_install_plugin(<name>) installs it where the Backplane that it is built for looks, or
# in BACKPLANE_PLUGIN_INSTALL_DIR if that is set.
function(backplane_install_plugin name)
    if(NOT BACKPLANE_PLUGIN_INSTALL_DIR)
        set(BACKPLANE_PLUGIN_INSTALL_DIR "${Backplane_PLUGIN_DIR}")
    endif()
    install(TARGETS ${name} LIBRARY DESTINATION "${BACKPLANE_PLUGIN_INSTALL_DIR}" COMPONENT runtime)
endfunction()
