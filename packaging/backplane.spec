# --without cuda leaves the CUDA plugin out, even where there is a toolkit, and --without mpi the
# cluster helper. Only macros that rpm itself has are needed, so that this builds on any distribution.
%bcond_without cuda
%bcond_without mpi
%bcond_without check
%{!?_unitdir:%global _unitdir %{_prefix}/lib/systemd/system}

Name:           backplane
Version:        0.1.0
Release:        1%{?dist}
Summary:        Runs language models on the CPU and on GPUs
License:        MIT
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64

BuildRequires:  cmake >= 3.25
BuildRequires:  gcc-c++
BuildRequires:  glslc
BuildRequires:  ninja-build
BuildRequires:  cmake(fmt)
BuildRequires:  cmake(nlohmann_json)
BuildRequires:  cmake(tomlplusplus)
BuildRequires:  boost-devel
BuildRequires:  pkgconfig(libcrypto)
BuildRequires:  pkgconfig(libcurl)
BuildRequires:  pkgconfig(libedit)
BuildRequires:  pkgconfig(libpcre2-8)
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

%package libs
Summary:        Backplane's C library
Requires:       %{name}%{?_isa} = %{version}-%{release}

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
%{?set_build_flags}
%{?with_mpi:%{?_openmpi_load}}
cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_INSTALL_PREFIX=%{_prefix} \
    -DCMAKE_INSTALL_LIBDIR=%{_lib} \
    -DCMAKE_INSTALL_LIBEXECDIR=%{_libexecdir} \
    -DCMAKE_INSTALL_SYSCONFDIR=%{_sysconfdir} \
    -DCMAKE_INSTALL_DOCDIR=%{_docdir}/%{name} \
    -DCMAKE_INSTALL_SO_NO_EXE=OFF \
    -DBACKPLANE_CUDA=%{?with_cuda:AUTO}%{!?with_cuda:OFF} \
    -DBACKPLANE_MPI=%{?with_mpi:ON}%{!?with_mpi:OFF} \
    -DBUILD_TESTING=%{with check}
cmake --build build %{?_smp_mflags}

%install
DESTDIR=%{buildroot} cmake --install build

%if %{with check}
%check
ctest --test-dir build --output-on-failure %{?_smp_mflags}
%endif

%post
%{?systemd_post:%systemd_post backplane.service}

%preun
%{?systemd_preun:%systemd_preun backplane.service}

%postun
%{?systemd_postun_with_restart:%systemd_postun_with_restart backplane.service}

%files
%dir %{_docdir}/%{name}
%license %{_docdir}/%{name}/LICENSE
%doc %{_docdir}/%{name}/*.md
%doc %{_docdir}/%{name}/*.svg
%dir %{_sysconfdir}/backplane
%dir %{_sysconfdir}/backplane/config.d
%config(noreplace) %{_sysconfdir}/backplane/config.toml
%{_bindir}/backplane
%{_libdir}/backplane/
%dir %{_libexecdir}/backplane
%{_libexecdir}/backplane/probe
%{_libexecdir}/backplane/pull
%{_libexecdir}/backplane/serve
%{_unitdir}/backplane.service
%{_datadir}/bash-completion/completions/backplane
%{_datadir}/fish/vendor_completions.d/backplane.fish
%{_datadir}/zsh/site-functions/_backplane
%{_mandir}/man[15]/backplane*

%if %{with mpi}
%files cluster
%{_libexecdir}/backplane/cluster
%endif

%files libs
%{_libdir}/libbackplane.so.*

%files devel
%{_includedir}/backplane/
%{_libdir}/cmake/Backplane/
%{_libdir}/libbackplane.so
%{_libdir}/pkgconfig/backplane*.pc
%{_datadir}/backplane/

%changelog
* Sat Dec 26 2026 The Backplane authors <backplane@example.org> - 0.1.0-1
- First packaging
