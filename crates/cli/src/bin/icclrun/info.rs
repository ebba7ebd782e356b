//! `icclrun --info`. What goes wrong is part of the report, which never fails.

use std::fmt::Display;
use std::{env, fs, thread};

use iccl_bootstrap::mpi::Library;
use iccl_bootstrap::{Interface, Launch};
use iccl_core::{Result, Settings};
use iccl_reduce::Kernels;

const PROGRAMS: [&str; 6] = ["mpirun", "mpirun.openmpi", "mpirun.mpich", "srun", "torchrun", "ssh"];

/// Device files, by how their names begin.
const DEVICES: [(&str, &str); 6] = [
    ("nvidia", "NVIDIA"),
    ("mxcd", "MetaX"),
    ("kfd", "AMD"),
    ("mtgpu", "Moore Threads"),
    ("iluvatar", "Iluvatar"),
    ("cambricon_dev", "Cambricon"),
];

pub(crate) fn report() -> String {
    let system = rustix::system::uname();
    let [host, release, machine] =
        [system.nodename(), system.release(), system.machine()].map(|text| text.to_string_lossy());
    let (cpus, settings) =
        (thread::available_parallelism().map_or(0, usize::from), Settings::from_env());
    let simd = Kernels::detect(settings.as_ref().ok().and_then(|settings| settings.simd)).simd();
    let interfaces = Interface::chosen().and_then(|chosen| chosen.map_or_else(Interface::all, Ok));
    let lines = [
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("features", list(cfg!(feature = "mpi").then_some("mpi"))),
        ("host", format!("{host}, Linux {release} on {machine}, {cpus} CPUs, {simd:?} kernels")),
        ("launcher", or_error(Launch::peek().map(|launch| format!("{launch:?}")))),
        ("programs", list(PROGRAMS.into_iter().filter_map(find_program))),
        ("MPI", list(Library::loaded())),
        ("libraries", list(["libpmix.so.2"].into_iter().filter(|name| loads(name)))),
        ("devices", list(devices())),
        ("interfaces", or_error(interfaces.map(list))),
        ("settings", or_error(settings.map(|_| list(variables())))),
    ];
    lines.iter().map(|(name, value)| format!("{name:12}{value}\n")).collect()
}

fn list(items: impl IntoIterator<Item: Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

fn or_error(outcome: Result<String>) -> String {
    outcome.unwrap_or_else(|error| format!("error: {error}"))
}

fn find_program(name: &str) -> Option<String> {
    let mut places = Vec::from_iter(env::split_paths(&env::var_os("PATH")?)).into_iter();
    places.find_map(|place| {
        place.join(name).is_file().then(|| place.join(name).display().to_string())
    })
}

fn loads(name: &str) -> bool {
    // SAFETY: a rank would load this library too. It stays loaded, so no finaliser runs.
    unsafe { libloading::Library::new(name) }.map(std::mem::forget).is_ok()
}

fn devices() -> Vec<String> {
    let entries = fs::read_dir("/dev").into_iter().flatten().flatten();
    let names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let found =
        DEVICES.iter().filter(|(start, _)| names.iter().any(|name| name.starts_with(start)));
    found.map(|(_, vendor)| format!("{vendor} (this build uses host memory only)")).collect()
}

fn variables() -> Vec<String> {
    let all = env::vars_os()
        .map(|(name, value)| [name, value].map(|it| it.to_string_lossy().into_owned()));
    let ours = all.filter(|[name, _]| name.starts_with("INFINICCL_"));
    let show = |[name, value]: [String; 2]| match &*name {
        "INFINICCL_SECRET" => format!("{name} is set"),
        _ => format!("{name}={value}"),
    };
    ours.map(show).collect()
}
