# The page's own files and the distribution's libraries, side by side. The build tree has links.
set(page_folder share/backplane/page)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/${page_folder}")

function(add_page_file source name)
    file(REAL_PATH "${source}" file)
    file(CREATE_LINK "${file}" "${PROJECT_BINARY_DIR}/${page_folder}/${name}" SYMBOLIC COPY_ON_ERROR)
    install(FILES "${file}" DESTINATION ${page_folder} RENAME ${name} COMPONENT server)
endfunction()

foreach(name chat.js dom.js icon.svg index.html main.js markdown.js messages.js server.js storage.js
        style.css system.js)
    add_page_file("${name}" ${name})
endforeach()

foreach(library marked purify highlight)
    string(TOUPPER "BACKPLANE_PAGE_${library}" variable)
    find_file(${variable} ${library}.min.js NO_CMAKE_FIND_ROOT_PATH
        PATHS /usr/share/javascript /usr/share/nodejs /usr/lib/node_modules
        PATH_SUFFIXES marked dompurify/dist highlight.js
        DOC "The browser's build of a library that the server's page uses")
    if(${variable})
        add_page_file("${${variable}}" ${library}.js)
    else()
        message(STATUS "The page: without ${library}.min.js, which was not found; see docs/page.md")
    endif()
endforeach()
