# Fails unless frozen/ holds just the files that frozen.sha256 names, with those sums.
cmake_minimum_required(VERSION 3.25)

file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/frozen.sha256" recorded)
file(GLOB_RECURSE files RELATIVE "${CMAKE_CURRENT_LIST_DIR}" "${CMAKE_CURRENT_LIST_DIR}/frozen/*")
foreach(file IN LISTS files)
    file(SHA256 "${CMAKE_CURRENT_LIST_DIR}/${file}" sum)
    if(NOT "${sum}  ${file}" IN_LIST recorded)
        message(FATAL_ERROR "${file} is not as it was released; restore it. "
            "A change to the ABI takes a new minor version, which freeze.sh then copies.")
    endif()
    list(REMOVE_ITEM recorded "${sum}  ${file}")
endforeach()
if(NOT recorded STREQUAL "")
    message(FATAL_ERROR "Released files are missing; restore them: ${recorded}")
endif()
