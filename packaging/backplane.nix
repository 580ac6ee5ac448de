# For Nixpkgs. From the top of the source:
#
#     nix-build -E '(import <nixpkgs> { }).callPackage ./packaging/backplane.nix { }'
{
  lib,
  stdenv,
  boost,
  cmake,
  curl,
  fmt,
  libedit,
  libjpeg,
  libpng,
  libwebp,
  ninja,
  nlohmann_json,
  openssl,
  pcre2,
  pkg-config,
  protozero,
  shaderc,
  tomlplusplus,
  utf8proc,
  vulkan-headers,
  vulkan-loader,
  vulkan-volk,
  zlib,
}:

stdenv.mkDerivation {
  pname = "backplane";
  version = "0.1.0";
  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.gitTracked ../.;
  };

  nativeBuildInputs = [ cmake ninja pkg-config shaderc ];
  buildInputs = [
    boost
    curl
    fmt
    libedit
    libjpeg
    libpng
    libwebp
    nlohmann_json
    openssl
    pcre2
    protozero
    tomlplusplus
    utf8proc
    vulkan-headers
    vulkan-volk
    zlib
  ];

  cmakeFlags = [
    "-DBACKPLANE_CUDA=OFF"
    "-DBACKPLANE_MPI=OFF"
    "-DBACKPLANE_VULKAN=ON"
    "-DBUILD_TESTING=OFF"
    "-DCMAKE_UNITY_BUILD=ON"
    "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"
  ];

  # The plugin opens the loader at run time, and Nix has no common folder of libraries.
  postFixup = ''
    patchelf --add-rpath ${lib.makeLibraryPath [ vulkan-loader ]} $out/lib/backplane/plugins/vulkan.so
  '';

  meta = {
    description = "Runs language models on the CPU and on GPUs";
    license = lib.licenses.mit;
    mainProgram = "backplane";
    platforms = [ "aarch64-linux" "powerpc64le-linux" "riscv64-linux" "x86_64-linux" ];
  };
}
