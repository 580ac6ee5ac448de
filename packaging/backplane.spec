# For Fedora. --with cuda adds the package of the CUDA plugin, and --without mpi leaves out that of
# the cluster helper. --with page_libraries copies in the JavaScript libraries of the server's page,
# which Fedora does not package. Elsewhere, `rpmbuild --load rpm-macros` supplies Fedora's macros.
%bcond_with cuda
%bcond_with page_libraries
%bcond_without mpi
%bcond_without check

# Plugins are not libraries that another package could link.
%global __provides_exclude_from ^%{_libdir}/backplane/

Name:           backplane
Version:        0.1.0
Release:        1%{?dist}
Summary:        Runs language models on the CPU and on GPUs
License:        MIT
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64 ppc64le riscv64

BuildRequires:  cmake >= 3.25
BuildRequires:  gcc-c++
BuildRequires:  glslc
BuildRequires:  ninja-build
BuildRequires:  systemd-rpm-macros
BuildRequires:  cmake(fmt)
BuildRequires:  cmake(nlohmann_json)
BuildRequires:  cmake(tomlplusplus)
BuildRequires:  boost-devel
BuildRequires:  protozero-devel
BuildRequires:  pkgconfig(libcrypto)
BuildRequires:  pkgconfig(libcurl)
BuildRequires:  pkgconfig(libedit)
BuildRequires:  pkgconfig(libjpeg)
BuildRequires:  pkgconfig(libpcre2-8)
BuildRequires:  pkgconfig(libpng)
BuildRequires:  pkgconfig(libwebpdemux)
BuildRequires:  pkgconfig(libutf8proc)
BuildRequires:  pkgconfig(zlib)
BuildRequires:  vulkan-headers
BuildRequires:  vulkan-volk-devel
%if %{with mpi}
BuildRequires:  openmpi-devel
%endif
%if %{with check}
BuildRequires:  cmake(Catch2)
BuildRequires:  make
BuildRequires:  python3
BuildRequires:  python3-jinja2
%endif
Recommends:     ca-certificates
Recommends:     hwdata
Recommends:     mesa-vulkan-drivers%{?_isa}
Recommends:     vulkan-loader%{?_isa}
Provides:       backplane-plugin-abi-1%{?_isa} = 1.1

%description
Backplane runs GGUF files and Hugging Face folders: from the command line, as a
chat, or behind an OpenAI-compatible server. Its backends are plugins that open
their drivers at run time, so one build serves every machine.

%if %{with mpi}
%package cluster
Summary:        Spreads a model over the machines of an MPI job
Requires:       %{name}%{?_isa} = %{version}-%{release}

%description cluster
The helper behind Backplane's --cluster.
%endif

%if %{with cuda}
%package cuda
Summary:        Backplane's plugin for NVIDIA's cards
Requires:       backplane-plugin-abi-1%{?_isa} >= 1.1

%description cuda
The CUDA plugin. It needs NVIDIA's driver, and nothing of the CUDA Toolkit.
%endif

%package libs
Summary:        Backplane's C library
Requires:       %{name}%{?_isa} >= %{version}-%{release}
Requires:       backplane-plugin-abi-1%{?_isa}

%description libs
The library for programs that embed Backplane.

%package devel
Summary:        Development files for Backplane's library and for new plugins
Requires:       %{name}-libs%{?_isa} = %{version}-%{release}

%description devel
Headers, CMake and pkg-config files, and a plugin to start from.

%prep
%autosetup

%build
%if %{with mpi}
%{_openmpi_load}
%endif
%cmake -G Ninja \
    -DCMAKE_INSTALL_LIBDIR=%{_lib} \
    -DCMAKE_INSTALL_LIBEXECDIR=%{_libexecdir} \
    -DCMAKE_INSTALL_SYSCONFDIR=%{_sysconfdir} \
    -DCMAKE_INSTALL_DOCDIR=%{_docdir}/%{name} \
    -DCMAKE_UNITY_BUILD=ON \
    -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
    -DBACKPLANE_CUDA=%{with cuda} \
    -DBACKPLANE_MPI=%{with mpi} \
    %{!?with_page_libraries:-DBACKPLANE_PAGE_HIGHLIGHT=OFF -DBACKPLANE_PAGE_MARKED=OFF -DBACKPLANE_PAGE_PURIFY=OFF} \
    -DBACKPLANE_VULKAN=ON \
    -DBUILD_TESTING=%{with check}
%cmake_build

%install
%cmake_install

%if %{with check}
%check
%ctest
%endif

%post
%systemd_post backplane.service

%preun
%systemd_preun backplane.service

%postun
%systemd_postun_with_restart backplane.service

%files
%dir %{_docdir}/%{name}
%license %{_docdir}/%{name}/LICENSE
%doc %{_docdir}/%{name}/*.md
%doc %{_docdir}/%{name}/*.png
%doc %{_docdir}/%{name}/*.svg
%dir %{_sysconfdir}/backplane
%dir %{_sysconfdir}/backplane/config.d
%config(noreplace) %{_sysconfdir}/backplane/config.toml
%{_bindir}/backplane
%dir %{_libdir}/backplane
%dir %{_libdir}/backplane/plugins
%{_libdir}/backplane/plugins/cpu-*.so
%{_libdir}/backplane/plugins/vulkan.so
%dir %{_libexecdir}/backplane
%{_libexecdir}/backplane/decode-image
%{_libexecdir}/backplane/probe
%{_libexecdir}/backplane/pull
%{_libexecdir}/backplane/serve
%{_unitdir}/backplane.service
%dir %{_datadir}/backplane
%{_datadir}/backplane/page/
%{_datadir}/bash-completion/completions/backplane
%{_datadir}/fish/vendor_completions.d/backplane.fish
%{_datadir}/zsh/site-functions/_backplane
%{_mandir}/man[15]/backplane*

%if %{with mpi}
%files cluster
%{_libexecdir}/backplane/cluster
%endif

%if %{with cuda}
%files cuda
%{_libdir}/backplane/plugins/cuda.so
%endif

%files libs
%{_libdir}/libbackplane.so.0*

%files devel
%{_includedir}/backplane/
%{_libdir}/cmake/Backplane/
%{_libdir}/libbackplane.so
%{_libdir}/pkgconfig/backplane*.pc
%{_datadir}/backplane/examples/
%{_datadir}/backplane/plugin-*/

%changelog
* Sat Dec 26 2026 The Backplane authors <backplane@example.org> - 0.1.0-1
- First packaging
