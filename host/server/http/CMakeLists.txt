# Beast compiles slowly, so it has a target of its own that includes nothing else of the project.
# It is only headers, so a cross build uses those of the building machine.
find_path(BOOST_INCLUDE_DIRECTORY boost/beast.hpp REQUIRED)

backplane_add_library(http http_server.cpp)
target_include_directories(backplane_http SYSTEM PRIVATE "${BOOST_INCLUDE_DIRECTORY}")
target_link_libraries(backplane_http PRIVATE Threads::Threads)
if(WIN32)
    target_link_libraries(backplane_http PRIVATE mswsock ws2_32)
endif()

# One thread runs every handler, and gets it through a mutex. Asio's fences around each add nothing
# to that, and ThreadSanitizer cannot compile them.
target_compile_definitions(backplane_http PRIVATE BOOST_ASIO_DISABLE_FENCED_BLOCK)
