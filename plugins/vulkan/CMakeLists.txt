if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    cmake_minimum_required(VERSION 3.25)
    project(BackplaneVulkan VERSION 0.1.0 LANGUAGES C CXX)
    find_package(Backplane REQUIRED)
    include(FindTools.cmake)
endif()
find_package(Threads REQUIRED)

# The shaders take the weight types from backplane/blocks.h, through a generated formats.glsl.
get_target_property(api_directories Backplane::plugin_api INTERFACE_INCLUDE_DIRECTORIES)
list(GET api_directories 0 api_directory)
string(REGEX REPLACE "^\\$<BUILD_INTERFACE:(.*)>$" "\\1" api_directory "${api_directory}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${api_directory}/backplane/blocks.h")
file(READ "${api_directory}/backplane/blocks.h" blocks)
string(REGEX MATCHALL "BP_TYPE_[A-Z0-9_]+ = [0-9]+" type_constants "${blocks}")
string(REGEX MATCHALL "#define BP_[A-Z0-9_]+_LEVELS [^\n]*" level_tables "${blocks}")
string(REGEX MATCHALL "\n    X\\([^)]*\\)" format_rows "${blocks}")
string(REGEX MATCHALL "\n    ROW\\([^)]*\\)" codebook_rows "${blocks}")
list(SUBLIST format_rows 0 16 common_types)
list(TRANSFORM common_types REPLACE "^\n +X\\(([A-Z0-9_]+),.*" "BP_TYPE_\\1")
list(TRANSFORM format_rows REPLACE "^\n +X\\(" "FORMAT_IF(type, ")
list(TRANSFORM codebook_rows REPLACE "^\n +ROW\\(" "CODEBOOK_IF(type, ")
list(JOIN codebook_rows " " codebook_rows)
list(JOIN type_constants ", " type_constants)
list(JOIN level_tables "\n" level_tables)
list(JOIN format_rows " " format_rows)
file(CONFIGURE OUTPUT formats.glsl @ONLY CONTENT [[
const uint @type_constants@;
@level_tables@
#define FORMAT_OF(type) (@format_rows@ 0u)
#define CODEBOOK_OF(type) (@codebook_rows@ 0u)
]])

set(shader_outputs "")
set(shader_cases "")

# add_shader(<name> <file> [<flag>...])
macro(add_shader name file)
    set(output "${CMAKE_CURRENT_BINARY_DIR}/${name}.inc")
    add_custom_command(OUTPUT "${output}"
        COMMAND "${GLSLC}" --target-env=vulkan1.2 -I "${CMAKE_CURRENT_BINARY_DIR}" -O ${ARGN}
            -Werror -mfmt=c -MD -MF "${output}.d" -o "${output}"
            "${CMAKE_CURRENT_SOURCE_DIR}/shaders/${file}"
        DEPENDS shaders/${file} "${GLSLC}"
        DEPFILE "${output}.d"
        VERBATIM)
    list(APPEND shader_outputs "${output}")
    string(APPEND shader_cases "    if (name == \"${name}\") {\n"
        "        static constexpr uint32_t kCode[] =\n#include \"${name}.inc\"\n"
        "            ;\n        return kCode;\n    }\n")
endmacro()

# Drivers compile a matmul in under half the time if it knows only one weight type. The first 16
# of the table, which most files have, get such builds. The general build, which has the bare name, is
# for the others and for a gate of another type.
macro(add_shader_per_type name file)
    foreach(constant IN LISTS common_types)
        string(REGEX REPLACE ".*${constant} = ([0-9]+).*" "\\1" type "${type_constants}")
        add_shader(${name}_${type} ${file} -DONLY_TYPE=${type} ${ARGN})
    endforeach()
endmacro()

foreach(name attend attend_single choose_blocks convolve delta_rule elementwise embed hadamard
        merge_splits prepare reduce route sample_begin sample_collect sample_cut sample_scores
        sample_weigh scan score_blocks sort_choices store_keys sum_choices top_k)
    add_shader(${name} ${name}.comp)
endforeach()
add_shader(columns columns.comp)
add_shader(columns_dot columns.comp -DINTEGER_DOT)
add_shader_per_type(columns columns.comp)
add_shader_per_type(columns_dot columns.comp -DINTEGER_DOT)
add_shader_per_type(narrow_tiles narrow_tiles.comp)
add_shader_per_type(tiles tiles.comp)

# These are left to the driver to optimize. Debian 12's glslc keeps all dead code in a shader with
# matrices, of which the matmuls would have megabytes, and crashes on attention's arithmetic on them.
add_shader(narrow_tiles narrow_tiles.comp -O0)
add_shader(tiles tiles.comp -O0)
add_shader(attend_tiles attend_tiles.comp -O0)

configure_file(shaders.cpp.in shaders.cpp @ONLY)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp" PROPERTIES
    OBJECT_DEPENDS "${shader_outputs}")
set_source_files_properties("${VOLK_SOURCE}" PROPERTIES COMPILE_OPTIONS -w)
cmake_path(GET VOLK_SOURCE PARENT_PATH volk_directory)

add_library(backplane_vulkan_common STATIC
    api.cpp attention_dispatches.cpp flight.cpp gpu.cpp handover.cpp hardware.cpp
    linear_dispatches.cpp pipelines.cpp plan.cpp portable_matrices.cpp product_blocks.cpp program.cpp
    recurrent_dispatches.cpp reduction.cpp registration.cpp row_dispatches.cpp sampler.cpp session.cpp
    settings.cpp step_data.cpp uploads.cpp weight.cpp
    "${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp" "${VOLK_SOURCE}")
backplane_add_system_sources(backplane_vulkan_common system)
target_compile_features(backplane_vulkan_common PUBLIC cxx_std_20)
target_compile_definitions(backplane_vulkan_common PUBLIC BP_PLUGIN_VERSION="${PROJECT_VERSION}")
target_include_directories(backplane_vulkan_common PUBLIC .)
target_include_directories(backplane_vulkan_common SYSTEM PUBLIC
    "${VULKAN_INCLUDE_DIR}" "${volk_directory}")
target_link_libraries(backplane_vulkan_common PUBLIC
    Backplane::plugin_api Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(backplane_vulkan_common PROPERTIES
    POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)

backplane_add_plugin(vulkan entry.cpp)
target_link_libraries(vulkan PRIVATE backplane_vulkan_common)
backplane_install_plugin(vulkan)
