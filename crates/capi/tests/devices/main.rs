//! The C interface on a stand-in for NVIDIA's driver.

use std::env;
use std::process::Command;

use iccl_standins::{Standin, Vendor};
use iccl_tests::devices::Devices;

#[test]
fn a_c_program_uses_its_devices() {
    let (here, directory) = (env!("CARGO_MANIFEST_DIR"), tempfile::tempdir().unwrap());
    let (program, this) = (directory.path().join("program"), env::current_exe().unwrap());
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c99", "-Wall", "-Wextra", "-Werror", &format!("-I{here}/include")]);
    compiler.arg(format!("{here}/tests/devices/program.c")).arg("-o").arg(&program);
    // Cargo puts the library beside this test.
    for libraries in [this.parent().unwrap(), &Standin::new(Vendor::Nvidia).directory()] {
        compiler.arg("-L").arg(libraries).arg(format!("-Wl,-rpath,{}", libraries.display()));
    }
    assert!(compiler.args(["-linfiniccl", "-l:libcuda.so.1"]).status().unwrap().success());

    let devices = Devices::of("nvidia nvidia");
    devices.run(&devices.job([program])).assert_success().assert_printed(1, "passed");
    assert!(devices.counters(0).all_reduce.calls > 0 && devices.counters(0).send.calls > 0);
}
