find_package(JPEG QUIET)
find_package(PNG QUIET)
pkg_check_modules(WEBP QUIET IMPORTED_TARGET libwebpdemux libwebp)
if(NOT (JPEG_FOUND AND PNG_FOUND AND WEBP_FOUND))
    message(STATUS "Helper decode-image: left out, since it needs libjpeg, libpng and libwebp")
    return()
endif()

add_executable(backplane_image_decoder formats.cpp main.cpp orientation.cpp)
target_link_libraries(backplane_image_decoder PRIVATE
    backplane_images JPEG::JPEG PNG::PNG PkgConfig::WEBP)
backplane_install_helper(backplane_image_decoder decode-image)
