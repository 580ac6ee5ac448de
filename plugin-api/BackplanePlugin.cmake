# backplane_add_plugin(<name> <source>...) makes <name>.so, which exports its entry point alone.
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
    endif()
endfunction()

# backplane_install_plugin(<name>) installs it where the Backplane that it is built for looks, or
# in BACKPLANE_PLUGIN_INSTALL_DIR if that is set.
function(backplane_install_plugin name)
    if(NOT BACKPLANE_PLUGIN_INSTALL_DIR)
        set(BACKPLANE_PLUGIN_INSTALL_DIR "${Backplane_PLUGIN_DIR}")
    endif()
    install(TARGETS ${name} LIBRARY DESTINATION "${BACKPLANE_PLUGIN_INSTALL_DIR}" COMPONENT runtime)
endfunction()
