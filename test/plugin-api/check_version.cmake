# Fails if the ABI's headers differ from the frozen copy of the version that they claim to be.
cmake_minimum_required(VERSION 3.25)

set(live "${CMAKE_CURRENT_LIST_DIR}/../../plugin-api/include/backplane")
file(READ "${live}/plugin.h" text)
string(REGEX MATCH "#define BP_ABI_MAJOR ([0-9]+)\n#define BP_ABI_MINOR ([0-9]+)" _ "${text}")
set(version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
set(frozen "${CMAKE_CURRENT_LIST_DIR}/frozen/${version}/backplane")

# The ABI is three headers and the extensions, whether those were added or removed since.
set(headers blocks.h graph.h plugin.h)
file(GLOB candidates "${live}/*.h" "${frozen}/*.h")
foreach(candidate IN LISTS candidates)
    file(STRINGS "${candidate}" extension REGEX "^#define BP_EXTENSION_")
    if(extension)
        cmake_path(GET candidate FILENAME name)
        list(APPEND headers "${name}")
    endif()
endforeach()

foreach(header IN LISTS headers)
    execute_process(COMMAND "${CMAKE_COMMAND}" -E compare_files "${live}/${header}"
        "${frozen}/${header}" RESULT_VARIABLE differs)
    if(differs)
        message(FATAL_ERROR "${header} is not as it was frozen for ABI ${version}. Raise "
            "BP_ABI_MINOR and run test/plugin-api/freeze.sh, or run it with --replace if "
            "${version} has not been released.")
    endif()
endforeach()
