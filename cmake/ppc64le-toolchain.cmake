# For ppc64le Linux, with Debian's cross compiler and its packages for ppc64el.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ppc64le)

set(CMAKE_C_COMPILER powerpc64le-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER powerpc64le-linux-gnu-g++)
set(PKG_CONFIG_EXECUTABLE powerpc64le-linux-gnu-pkg-config CACHE FILEPATH "")
