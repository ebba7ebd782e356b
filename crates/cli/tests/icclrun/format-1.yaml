# Every key of the first released format. Never change this file: it must always open.
common_dir: /srv/project
common_user: alice
install_dir: "/opt/our tools"
cmake_flags: -DWITH_OMPI=ON "-DNOTE=a b"
launcher_script: /srv/wrap.sh
backend_args:
  --mca: ["pml ob1", "btl ^openib"]
  --bind-to: core
backend_env:
  GREETING: hello
  PATH: /opt/bin
nodes:
  - ip: 198.51.100.1
    type: cpu
  - ip: 198.51.100.2
    type: cpu
    slots: 3
    user: bob
    dir: /home/bob/project
    cmake_flags: -DWITH_MPICH=ON
    backend_env:
      GREETING: hi
      PATH: /home/bob/bin
