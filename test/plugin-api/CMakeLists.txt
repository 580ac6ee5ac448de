# Each public C header must compile alone, as strict C11 and C++11. A failure stops the build.
file(GLOB headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/plugin-api/include/backplane/*.h")
add_library(header-check OBJECT)
foreach(header IN LISTS headers)
    cmake_path(GET header STEM name)
    foreach(suffix c cpp)
        file(CONFIGURE OUTPUT "${name}.${suffix}" CONTENT "#include <backplane/${name}.h>\n")
        target_sources(header-check PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${name}.${suffix}")
    endforeach()
endforeach()
target_link_libraries(header-check PRIVATE Backplane::plugin_api)
target_compile_options(header-check PRIVATE -pedantic-errors)
set_target_properties(header-check PROPERTIES
    C_EXTENSIONS OFF CXX_STANDARD 11 EXPORT_COMPILE_COMMANDS OFF)

# A plugin for each frozen version of the ABI, which sees none of today's headers.
file(GLOB versions CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/frozen" frozen/*)
foreach(version IN LISTS versions)
    add_library(frozen-${version} MODULE frozen/${version}/example.c)
    target_include_directories(frozen-${version} PRIVATE frozen/${version})
    set_target_properties(frozen-${version} PROPERTIES
        PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib/frozen")
endforeach()
list(TRANSFORM versions PREPEND frozen- OUTPUT_VARIABLE frozen_plugins)
add_test(NAME "plugin-api: the frozen files are as they were released"
    COMMAND "${CMAKE_COMMAND}" "-Dfolder=${CMAKE_CURRENT_SOURCE_DIR}"
        -P "${CMAKE_CURRENT_SOURCE_DIR}/check_frozen.cmake")
add_test(NAME "plugin-api: the ABI's headers are those that were frozen for its version"
    COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/check_version.cmake")

backplane_add_test(plugin-api
    SOURCES decode_test.cpp frozen_test.cpp fusion_test.cpp
    POSIX exports_test.cpp opencl_test.cpp
    LIBRARIES backplane_decode backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS cpu-baseline example header-check host ${frozen_plugins})
set_source_files_properties(decode_test.cpp PROPERTIES
    COMPILE_DEFINITIONS "DECODED_BLOCKS=\"${CMAKE_CURRENT_SOURCE_DIR}/decoded_blocks.txt\"")
target_compile_definitions(test-plugin-api PRIVATE BACKPLANE_IS_SANITIZED=${is_sanitized})
if(TARGET opencl)
    add_dependencies(test-plugin-api opencl)
    if(BACKPLANE_TEST_FULL AND NOT BACKPLANE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
        set(name "plugin-api: check-plugin finds each bug that is planted in the OpenCL example")
        add_test(NAME "${name}" COMMAND Python3::Interpreter -B
            "${CMAKE_CURRENT_SOURCE_DIR}/planted_bugs_test.py" $<TARGET_FILE:host> "${CMAKE_CXX_COMPILER}")
        set_tests_properties("${name}" PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 1800)
    endif()
endif()
