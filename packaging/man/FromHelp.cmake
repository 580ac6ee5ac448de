# Writes the manual pages of section 1 from what --help says, so that the two cannot differ.
#
#   cmake -DHOST=<command> -DVERSION=<release> -DTEMPLATE=<backplane.1.in> -DOUTPUT=<folder> -P <this>
#
# HOST is empty in a cross build that cannot run the program. There is then only the main page.
cmake_minimum_required(VERSION 3.25)

# Escaped for roff.
function(read_help variable)
    execute_process(COMMAND ${HOST} ${ARGN} --help OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
    string(REPLACE "\\" "\\e" text "${text}")
    string(REPLACE "-" "\\-" text "${text}")
    string(REGEX REPLACE "`([^`]*)`" "\\\\fB\\1\\\\fR" text "${text}")
    set(${variable} "${text}" PARENT_SCOPE)
endfunction()

# Adds the command to the main page's list, too.
function(write_page command)
    read_help(help ${command})
    string(REPLACE "-" "\\-" spelling "${command}")
    if(NOT help MATCHES "^([^\n]*)\\.\n\nUsage: [^ ]+ [^ ]+ ([^\n]*)\n(\n.*)$")
        message(FATAL_ERROR "the help of ${command} has an unknown form")
    endif()
    set(summary "${CMAKE_MATCH_1}")
    set(usage "${CMAKE_MATCH_2}")
    string(REGEX REPLACE "\n  (([^ \n]+ )*[^ \n]+)  +" ".TP\n\\\\fB\\1\\\\fR\n\\\\&" options
        "${CMAKE_MATCH_3}")
    string(REPLACE ".TP\n" "\n.TP\n" options "${options}")

    string(REGEX REPLACE "^-*(.+)" "backplane-\\1" page "${command}")
    string(TOUPPER "${page}" title)
    string(REPLACE "-" "\\-" name "${page}")
    file(WRITE "${OUTPUT}/${page}.1"
        ".TH ${title} 1 \"\" \"Backplane ${VERSION}\" \"Backplane Manual\"\n"
        ".SH NAME\n${name} \\- ${summary}\n"
        ".SH SYNOPSIS\n.B backplane ${spelling}\n${usage}\n"
        ".SH OPTIONS${options}"
        ".SH SEE ALSO\n.BR backplane (1),\n.BR backplane.toml (5)\n")
    set(commands "${commands}\n.TP\n.B ${spelling}\n${summary}; see\n.BR ${name} (1)." PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE "${OUTPUT}")
set(commands ".B backplane \\-\\-help\nlists the commands.")
if(HOST)
    execute_process(COMMAND ${HOST} --help OUTPUT_VARIABLE overview COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "\n  [a-z-]+" names "${overview}")
    list(TRANSFORM names STRIP)
    foreach(command IN LISTS names)
        write_page(${command})
    endforeach()
endif()
file(READ "${TEMPLATE}" page)
string(REPLACE "%COMMANDS%" "${commands}" page "${page}")
file(WRITE "${OUTPUT}/backplane.1" "${page}")
