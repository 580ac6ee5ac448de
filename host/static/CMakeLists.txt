# The program and the library once more, with the backends inside. Only a plugin's entry point is
# compiled again, under a name of its own.
if(NOT CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
    message(FATAL_ERROR "BACKPLANE_STATIC is only for Linux")
endif()

add_library(backplane_linked_plugins OBJECT "${CMAKE_CURRENT_BINARY_DIR}/linked_plugins.cpp")
target_link_libraries(backplane_linked_plugins PUBLIC backplane_devices)

foreach(plugin cpu-amx cpu-avx2 cpu-avx512 cpu-avxvnni cpu-baseline cpu-dotprod cuda vulkan)
    if(NOT TARGET ${plugin})
        continue()
    endif()
    string(MAKE_C_IDENTIFIER "backplane_${plugin}_reg" entry)
    get_target_property(folder ${plugin} SOURCE_DIR)
    get_target_property(libraries ${plugin} LINK_LIBRARIES)
    add_library(${entry} STATIC "${folder}/entry.cpp")
    target_compile_definitions(${entry} PRIVATE
        "$<TARGET_PROPERTY:${plugin},COMPILE_DEFINITIONS>" BP_PLUGIN_ENTRY_NAME=${entry})
    target_link_libraries(${entry} PRIVATE ${libraries})
    target_link_libraries(backplane_linked_plugins PUBLIC ${entry})
    string(APPEND plugin_list "X(\"${plugin}\", ${entry}) ")
endforeach()
configure_file(linked_plugins.cpp.in linked_plugins.cpp @ONLY)

add_executable(host-static ../cli/serve_launcher.cpp)
target_link_libraries(host-static PRIVATE backplane_main backplane_linked_plugins)
install(PROGRAMS "$<TARGET_FILE:host-static>" TYPE BIN RENAME backplane-static COMPONENT static)

# ---- libbackplane.a: one object, so that its users need not know its parts ----

function(collect_archives target)
    get_target_property(libraries ${target} LINK_LIBRARIES)
    list(FILTER libraries INCLUDE REGEX "^backplane_")
    foreach(library IN LISTS libraries)
        get_target_property(type ${library} TYPE)
        if(type STREQUAL "STATIC_LIBRARY")
            list(APPEND archives "$<TARGET_FILE:${library}>")
        endif()
        collect_archives(${library})
    endforeach()
    list(REMOVE_DUPLICATES archives)
    return(PROPAGATE archives)
endfunction()

collect_archives(backplane_api)
collect_archives(backplane_linked_plugins)
set(objects $<TARGET_OBJECTS:backplane_api> $<TARGET_OBJECTS:backplane_linked_plugins>)

# volk's pointers have the names of Vulkan's functions, which the user's program may link too.
add_custom_command(OUTPUT whole.o
    COMMAND "${CMAKE_LINKER}" -r -o whole.o ${objects} --start-group ${archives} --end-group
    COMMAND "${CMAKE_OBJCOPY}" --wildcard -L "vk*" -L "volk*" whole.o
    DEPENDS backplane_api backplane_linked_plugins ${objects} ${archives}
    COMMAND_EXPAND_LISTS VERBATIM)
add_library(backplane-archive STATIC whole.o)
set_target_properties(backplane-archive PROPERTIES
    LINKER_LANGUAGE CXX OUTPUT_NAME backplane ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
install(TARGETS backplane-archive ARCHIVE COMPONENT static)
