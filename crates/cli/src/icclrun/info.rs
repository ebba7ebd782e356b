//! `icclrun --info`. The report never fails: errors are printed as part of it.

use std::fmt::Display;
use std::{env, thread};

use iccl_bootstrap::mpi::Library;
use iccl_bootstrap::{Interface, Launch};
use iccl_core::settings::unknown_variables;
use iccl_core::{Error, Result, Settings, Vendor};
use iccl_device::{HAS_NCCL, Runtime, feature_of, has_device, is_built};
use iccl_reduce::Kernels;

use crate::drop_in;

const PROGRAMS: [&str; 6] = ["mpirun", "mpirun.openmpi", "mpirun.mpich", "srun", "torchrun", "ssh"];

pub(crate) fn report() -> String {
    let system = rustix::system::uname();
    let [host, release, machine] =
        [system.nodename(), system.release(), system.machine()].map(|text| text.to_string_lossy());
    let cpus = thread::available_parallelism().map_or(0, usize::from);
    let settings = Settings::from_env();
    let simd = Kernels::detect(settings.as_ref().ok().and_then(|settings| settings.simd)).simd();
    let interfaces = Interface::chosen().and_then(|chosen| chosen.map_or_else(Interface::all, Ok));
    let lines = [
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("features", list(features())),
        ("host", format!("{host}, Linux {release} on {machine}, {cpus} CPUs, {simd:?} kernels")),
        ("launcher", or_error(Launch::peek().map(|launch| format!("{launch:?}")))),
        ("programs", list(PROGRAMS.into_iter().filter_map(find_program))),
        ("MPI", list(Library::loaded())),
        ("libraries", list(["libpmix.so.2"].into_iter().filter(|name| loads(name)))),
        ("drop-in", drop_in::installed().map_or_else(none, |path| path.display().to_string())),
        ("interfaces", or_error(interfaces.map(list))),
        ("settings", or_error(settings.clone().map(|_| list(variables())))),
    ];
    let unknown = Some(unknown_variables()).filter(|names| !names.is_empty());
    let unknown = unknown.map(|names| ("unknown", format!("{} (ignored)", list(names))));
    let lines =
        lines.into_iter().chain(unknown).chain(Vendor::ALL.iter().copied().filter_map(devices));
    let paths = settings.ok().map(|settings| ("device path", or_error(device_paths(&settings))));
    lines.chain(paths).map(|(name, value)| format!("{name:12}{value}\n")).collect()
}

fn list(items: impl IntoIterator<Item: Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

fn or_error(outcome: Result<String>) -> String {
    outcome.unwrap_or_else(|error| format!("error: {error}"))
}

fn none(reason: Error) -> String {
    format!("none: {reason}")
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

fn features() -> Vec<&'static str> {
    let vendors = Vendor::ALL.iter().filter(|&&it| is_built(it)).map(|&it| feature_of(it));
    let others =
        [("nccl", HAS_NCCL), ("mpi", cfg!(feature = "mpi")), ("ofi", cfg!(feature = "ofi"))];
    vendors.chain(others.into_iter().filter_map(|(name, is_on)| is_on.then_some(name))).collect()
}

/// Describes `vendor`'s devices and libraries, unless this build lacks the vendor and this host has
/// none of its devices.
fn devices(vendor: Vendor) -> Option<(&'static str, String)> {
    let describe = |runtime: &'static Runtime| {
        let library = iccl_hetero::vendor_library(runtime)
            .map(|it| or_error(it.map(|library| library.name())));
        let library = library.unwrap_or("no NCCL in this build".into());
        format!("{} devices by {}, {library}", runtime.device_count(), runtime.path().display())
    };
    let found = || Runtime::of(vendor).map_or_else(none, describe);
    (is_built(vendor) || has_device(vendor)).then(|| (vendor.name(), found()))
}

fn device_paths(settings: &Settings) -> Result<String> {
    let line = |(ranks, path): (usize, _)| format!("with {ranks} on this host, {}", or_error(path));
    let lines = Vec::from_iter(iccl_hetero::preview(&settings.device)?.into_iter().map(line));
    Ok(if lines.is_empty() {
        "none, since ranks here have no device".into()
    } else {
        lines.join(&format!("\n{:12}", ""))
    })
}

fn variables() -> Vec<String> {
    let all = env::vars_os()
        .map(|(name, value)| [name, value].map(|it| it.to_string_lossy().into_owned()));
    let unknown = unknown_variables();
    let ours = all.filter(|[name, value]| {
        name.starts_with("INFINICCL_") && !value.trim().is_empty() && !unknown.contains(name)
    });
    let show = |[name, value]: [String; 2]| {
        if name.ends_with("_SECRET") { format!("{name} is set") } else { format!("{name}={value}") }
    };
    ours.map(show).collect()
}
