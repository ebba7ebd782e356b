# A cluster file for `icclrun --config cluster.yaml`. docs/cluster-file.md has every key.

# The project's directory on the nodes.
common_dir: /srv/project
common_user: root

# What `--build` turns on.
cmake_flags: -DWITH_OMPI=ON

# Flags for mpirun.
backend_args:
  --mca: ["pml ob1", "btl self,vader,tcp"]

# Variables for every rank. $NAME is replaced on the node, and $$ is a dollar sign.
backend_env:
  INFINICCL_TIMEOUT: 120

nodes:
  - ip: node1
    type: cpu
    slots: 8
  - ip: node2
    type: cpu
    slots: 4
    backend_env:
      LD_LIBRARY_PATH: /opt/openmpi/lib
