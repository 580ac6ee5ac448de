# Fails unless `folder`/frozen/ holds just the files that frozen.sha256 names, with those sums.
cmake_minimum_required(VERSION 3.25)

file(STRINGS "${folder}/frozen.sha256" recorded)
file(GLOB_RECURSE files RELATIVE "${folder}" "${folder}/frozen/*")
foreach(file IN LISTS files)
    file(SHA256 "${folder}/${file}" sum)
    if(NOT "${sum}  ${file}" IN_LIST recorded)
        message(FATAL_ERROR "${file} is not as it was released; restore it. "
            "A change to an interface takes a new version, with a frozen folder of its own.")
    endif()
    list(REMOVE_ITEM recorded "${sum}  ${file}")
endforeach()
if(NOT recorded STREQUAL "")
    message(FATAL_ERROR "Released files are missing; restore them: ${recorded}")
endif()
