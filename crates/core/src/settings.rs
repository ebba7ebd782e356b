//! The `INFINICCL_*` variables that shape a communicator, and the parser for all variables.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub use crate::variables::{similar_variable, unknown_variables};
use crate::{Error, ErrorDetail, Memory, NetworkPath, Result, Vendor};

/// How long a wait lasts unless `INFINICCL_TIMEOUT` says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The longest timeout, about 30 years, which stands for none. Adding it to an `Instant` cannot overflow.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(1_000_000_000);

/// How long a node may be silent unless `INFINICCL_KEEPALIVE_TIMEOUT` says otherwise.
const DEFAULT_KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// The kernel counts keepalives in whole seconds, and needs a few of them to notice a silence.
const MIN_KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a call may make no progress before a warning, unless `INFINICCL_STALL_WARNING` says
/// otherwise. A status report does not count a shorter wait than the minimum as a stall.
const DEFAULT_STALL_WARNING: Duration = Duration::from_secs(60);
const MIN_STALL_WARNING: Duration = Duration::from_secs(1);

/// How large a trace may grow unless `INFINICCL_TRACE_LIMIT` says otherwise.
const DEFAULT_TRACE_LIMIT: usize = 256 << 20;

/// The largest value of `INFINICCL_CPU_THREADS`.
pub const MAX_CPU_THREADS: usize = 16;

/// Which backend runs the operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendChoice {
    /// Our own engine, with its algorithms and transports.
    Native,
    /// MPI's own collectives.
    Mpi,
}

impl BackendChoice {
    /// How `INFINICCL_BACKEND` spells each choice.
    pub const NAMES: &[(&str, Option<Self>)] =
        &[("auto", None), ("native", Some(Self::Native)), ("mpi", Some(Self::Mpi))];
}

/// The transports that the native backend must use. A single one is also used within a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportChoice {
    /// Shared memory.
    Shm,
    /// TCP.
    Tcp,
    /// MPI's sends and receives.
    Mpi,
    /// libfabric.
    Ofi,
    /// Shared memory within a node, and libfabric between nodes.
    ShmAndOfi,
    /// Shared memory within a node, and TCP between nodes.
    ShmAndTcp,
}

impl TransportChoice {
    /// How `INFINICCL_TRANSPORT` spells each choice.
    pub const NAMES: &[(&str, Option<Self>)] = &[
        ("auto", None),
        ("shm", Some(Self::Shm)),
        ("tcp", Some(Self::Tcp)),
        ("mpi", Some(Self::Mpi)),
        ("ofi", Some(Self::Ofi)),
        ("shm,ofi", Some(Self::ShmAndOfi)),
        ("shm,tcp", Some(Self::ShmAndTcp)),
    ];
}

/// The settings for one-sided operations over libfabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OfiSettings {
    /// `INFINICCL_OFI_TX_MUX_ENDPOINTS`: the transmit endpoints of each context.
    pub endpoints: usize,
    /// `INFINICCL_OFI_STX_MAX`: the most shared transmit contexts of a communicator.
    pub shared_contexts: usize,
}

impl OfiSettings {
    fn read(env: &Env<'_>) -> Result<Self> {
        let at_least = |name, least: usize| {
            let accepts = format!("a whole number from {least}");
            env.parse(name, &accepts, |text| text.parse().ok().filter(|&number| number >= least))
        };
        Ok(Self {
            endpoints: at_least("INFINICCL_OFI_TX_MUX_ENDPOINTS", 1)?.unwrap_or(1),
            // Those of `sockets`, the one provider with any that we can test, crash when a peer dies.
            shared_contexts: at_least("INFINICCL_OFI_STX_MAX", 0)?.unwrap_or(0),
        })
    }
}

/// Which kind of device a rank takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// Any device that is present, or else the CPU.
    #[default]
    Any,
    /// No device.
    Cpu,
    /// A device of this vendor. It is an error if there is none.
    Of(Vendor),
}

impl DeviceChoice {
    fn names() -> impl Iterator<Item = (&'static str, Self)> {
        let vendors = Vendor::ALL.iter().map(|&vendor| (vendor.name(), Self::Of(vendor)));
        [("auto", Self::Any), ("cpu", Self::Cpu)].into_iter().chain(vendors)
    }

    /// Reads a choice, and the device's number if a colon follows it.
    pub fn parse(text: &str) -> Option<(Self, Option<usize>)> {
        let (name, index) = match text.trim().split_once(':') {
            Some((name, index)) => (name, Some(index.parse().ok()?)),
            None => (text.trim(), None),
        };
        Some((Self::names().find(|(word, _)| word.eq_ignore_ascii_case(name))?.1, index))
    }

    /// What [`Self::parse`] accepts, for an error.
    pub fn syntax() -> String {
        let words = Vec::from_iter(Self::names().map(|(word, _)| word)).join(", ");
        format!("one of {words}, with a device's number or not, as in nvidia:1")
    }
}

/// The path that calls on device memory are forced to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DevicePath {
    /// The vendor's collective library.
    Vendor,
    /// CUDA IPC, on a GPU that all ranks share.
    Ipc,
    /// Staging through host memory and the native backend's transports.
    Staged,
}

impl DevicePath {
    /// How `INFINICCL_DEVICE_PATH` spells each choice.
    pub const NAMES: &[(&str, Option<Self>)] = &[
        ("auto", None),
        ("vendor", Some(Self::Vendor)),
        ("ipc", Some(Self::Ipc)),
        ("staged", Some(Self::Staged)),
    ];
}

/// The settings that matter only where some rank has a device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSettings {
    /// `INFINICCL_DEVICE`, up to a colon.
    pub choice: DeviceChoice,
    /// `INFINICCL_DEVICE`, after the colon.
    pub index: Option<usize>,
    /// `INFINICCL_DEVICE_PATH`.
    pub path: Option<DevicePath>,
    /// `INFINICCL_REPRODUCIBLE`: whether vendors' libraries only move data.
    pub reproducible: bool,
    /// `INFINICCL_POINTERS`: the memory type to assume if the runtime cannot tell.
    pub pointers: Memory,
    /// `INFINICCL_STREAM_WAITS`: whether a stream may wait for the host, instead of the caller.
    pub stream_waits: bool,
    /// If set, a stream that has poisoned integers waits until the communicator is aborted.
    /// If that takes too long, this is called with the error.
    pub on_unreported_error: Option<fn(&Error)>,
}

impl DeviceSettings {
    fn read(env: &Env<'_>) -> Result<Self> {
        let device = env.parse("INFINICCL_DEVICE", &DeviceChoice::syntax(), DeviceChoice::parse)?;
        let (choice, index) = device.unwrap_or_default();
        let kinds = [("device", Memory::Device), ("host", Memory::Host)];
        Ok(Self {
            choice,
            index,
            path: env.choice("INFINICCL_DEVICE_PATH", DevicePath::NAMES)?.flatten(),
            reproducible: env.switch("INFINICCL_REPRODUCIBLE")?.unwrap_or(false),
            pointers: env.choice("INFINICCL_POINTERS", &kinds)?.unwrap_or(Memory::Device),
            stream_waits: env.switch("INFINICCL_STREAM_WAITS")?.unwrap_or(true),
            on_unreported_error: None,
        })
    }
}

/// The name that `names` gives to `choice`.
pub fn name_of<T: PartialEq>(choice: T, names: &[(&'static str, T)]) -> &'static str {
    names.iter().find(|(_, named)| *named == choice).map_or("?", |(name, _)| name)
}

/// The widest instructions that reduction kernels may use. Results do not depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Simd {
    /// What the compiler's target always has: SSE2 on x86-64, NEON on Arm.
    Portable,
    /// AVX2 with F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

/// One rank's settings. `None` leaves the choice to the library.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `INFINICCL_TIMEOUT`: how long a call may wait without progress.
    pub timeout: Duration,
    /// `INFINICCL_KEEPALIVE_TIMEOUT`: how long another node's kernel may leave this rank unanswered.
    pub keepalive_timeout: Duration,
    /// `INFINICCL_STALL_WARNING`: how long a call may wait without progress before a warning.
    pub stall_warning: Duration,
    /// `INFINICCL_BACKEND`.
    pub backend: Option<BackendChoice>,
    /// `INFINICCL_TRANSPORT`.
    pub transport: Option<TransportChoice>,
    /// `INFINICCL_SIMD`.
    pub simd: Option<Simd>,
    /// `INFINICCL_ALGORITHMS`, which only the table of algorithms can read.
    pub algorithms: Option<String>,
    /// `INFINICCL_NETWORK_PATH`, which takes the place of a measurement.
    pub network_path: Option<NetworkPath>,
    /// `INFINICCL_KERNEL_COPY`: whether large messages use CMA (`process_vm_readv`).
    pub kernel_copy: Option<bool>,
    /// `INFINICCL_STREAM_BYTES`: the smallest output that is written with non-temporal stores.
    pub stream_bytes: Option<usize>,
    /// `INFINICCL_CPU_THREADS`: how many threads share a large copy or reduction, with its caller.
    pub cpu_threads: Option<usize>,
    /// `INFINICCL_FIRST_CALL`: where the counters start, so that tests can reach their limits.
    pub first_call: u64,
    /// `INFINICCL_TRACE`: the file to which every call is added.
    pub trace: Option<PathBuf>,
    /// `INFINICCL_TRACE_LIMIT`: the size of that file from which no more calls are added.
    pub trace_limit: usize,
    /// The settings for devices.
    pub device: DeviceSettings,
    /// The settings for libfabric.
    pub ofi: OfiSettings,
}

impl Settings {
    /// Reads the process's environment.
    pub fn from_env() -> Result<Self> {
        Self::read(&Env::process())
    }

    /// Reads `env`.
    pub fn read(env: &Env<'_>) -> Result<Self> {
        let accepts = "a number of seconds above 0 and up to 1e9, such as 600 or 0.5, or off";
        let timeout = env.parse("INFINICCL_TIMEOUT", accepts, parse_timeout)?;
        let accepts = "a number of seconds from 3 to 1e9, or off";
        let keepalive_timeout = env.parse("INFINICCL_KEEPALIVE_TIMEOUT", accepts, |text| {
            parse_timeout(text).filter(|&timeout| timeout >= MIN_KEEPALIVE_TIMEOUT)
        })?;
        let accepts = "a number of seconds from 1 to 1e9, or off";
        let stall_warning = env.parse("INFINICCL_STALL_WARNING", accepts, |text| {
            parse_timeout(text).filter(|&limit| limit >= MIN_STALL_WARNING)
        })?;
        let accepts = "bytes above 0, as in 500M or 2G, or off";
        let trace_limit = env.parse("INFINICCL_TRACE_LIMIT", accepts, |text| {
            let off = text.eq_ignore_ascii_case("off").then_some(usize::MAX);
            off.or_else(|| parse_bytes(text)).filter(|&bytes| bytes > 0)
        })?;
        let levels = [
            ("auto", None),
            ("portable", Some(Simd::Portable)),
            ("avx2", Some(Simd::Avx2)),
            ("avx512", Some(Simd::Avx512)),
        ];
        let first_call =
            env.parse("INFINICCL_FIRST_CALL", "a whole number below 2^48", |text| {
                text.parse().ok().filter(|&number| number < 1_u64 << 48)
            })?;
        Ok(Self {
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            keepalive_timeout: keepalive_timeout.unwrap_or(DEFAULT_KEEPALIVE_TIMEOUT),
            stall_warning: stall_warning.unwrap_or(DEFAULT_STALL_WARNING),
            backend: env.choice("INFINICCL_BACKEND", BackendChoice::NAMES)?.flatten(),
            transport: env.choice("INFINICCL_TRANSPORT", TransportChoice::NAMES)?.flatten(),
            simd: env.choice("INFINICCL_SIMD", &levels)?.flatten(),
            algorithms: env.get("INFINICCL_ALGORITHMS"),
            network_path: env.parse(
                "INFINICCL_NETWORK_PATH",
                "a round-trip time and a bandwidth in whole numbers, as in 20ms,1Gbit or 50us,2500Mbit",
                NetworkPath::parse,
            )?,
            kernel_copy: env.switch("INFINICCL_KERNEL_COPY")?,
            stream_bytes: env.parse(
                "INFINICCL_STREAM_BYTES",
                "bytes, as in 4096 or 8M",
                parse_bytes,
            )?,
            cpu_threads: read_cpu_threads(env)?,
            first_call: first_call.unwrap_or(0),
            trace: env.get("INFINICCL_TRACE").map(PathBuf::from),
            trace_limit: trace_limit.unwrap_or(DEFAULT_TRACE_LIMIT),
            device: DeviceSettings::read(env)?,
            ofi: OfiSettings::read(env)?,
        })
    }
}

/// `INFINICCL_STAGING_THREADS` is another name, which counts if the first is unset.
fn read_cpu_threads(env: &Env<'_>) -> Result<Option<usize>> {
    let accepts = format!("auto, or a whole number from 1 to {MAX_CPU_THREADS}");
    let parse = |text: &str| match text.parse() {
        Ok(count @ 1..=MAX_CPU_THREADS) => Some(Some(count)),
        _ => text.eq_ignore_ascii_case("auto").then_some(None),
    };
    let read = |name| env.parse(name, &accepts, parse);
    Ok(read("INFINICCL_CPU_THREADS")?.or(read("INFINICCL_STAGING_THREADS")?).flatten())
}

fn parse_timeout(text: &str) -> Option<Duration> {
    if text.eq_ignore_ascii_case("off") {
        return Some(MAX_TIMEOUT);
    }
    let timeout = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
    (!timeout.is_zero() && timeout <= MAX_TIMEOUT).then_some(timeout)
}

/// Reads a whole number of bytes, with K, M or G for powers of 1024.
pub fn parse_bytes(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit =
        ["", "K", "M", "G"].iter().position(|it| it.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits.parse::<usize>().ok()?.checked_mul(1 << (10 * unit))
}

/// Environment variables: the process's, or a test's.
pub struct Env<'a>(Option<&'a [(&'a str, &'a str)]>);

impl<'a> Env<'a> {
    /// The process's environment.
    pub fn process() -> Self {
        Self(None)
    }

    /// An environment of just `variables`.
    pub fn of(variables: &'a [(&'a str, &'a str)]) -> Self {
        Self(Some(variables))
    }

    /// The value of `name` without surrounding space. An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<String> {
        let value = match self.0 {
            Some(variables) => variables.iter().find(|(key, _)| *key == name)?.1.to_owned(),
            None => env::var_os(name)?.to_string_lossy().into_owned(),
        };
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// The value of `name` as `parse` reads it. If it cannot, the error says what `name` accepts.
    pub fn parse<T>(
        &self,
        name: &str,
        accepts: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        match parse(&value) {
            None => {
                Err(ErrorDetail::Setting { name: name.into(), value, accepts: accepts.into() }
                    .into())
            }
            parsed => Ok(parsed),
        }
    }

    /// Whether `name` is on or off.
    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        let words = ["0", "1", "off", "on", "false", "true", "no", "yes"];
        self.choice(name, &Vec::from_iter(words.into_iter().zip([false, true].repeat(4))))
    }

    /// The choice that `name` spells, in any letter case.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        self.parse(name, &format!("one of {}", words.join(", ")), |text| {
            choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|choice| choice.1)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn values_may_have_any_case_and_padding() {
        let env = [("INFINICCL_TIMEOUT", " 0.5 "), ("INFINICCL_SIMD", "AVX2")];
        let settings = Settings::read(&Env::of(&env)).unwrap();
        assert_eq!(settings.timeout, Duration::from_millis(500));
        assert_eq!(settings.simd, Some(Simd::Avx2));
    }

    #[test]
    fn an_empty_variable_is_unset() {
        let settings = Settings::read(&Env::of(&[("INFINICCL_TIMEOUT", "")])).unwrap();
        assert_eq!(settings.timeout, DEFAULT_TIMEOUT);
    }

    #[test]
    fn the_timeout_can_be_turned_off() {
        let settings = Settings::read(&Env::of(&[("INFINICCL_TIMEOUT", "Off")])).unwrap();
        assert_eq!(settings.timeout, MAX_TIMEOUT);
    }

    #[test]
    fn the_staging_threads_count_only_if_the_cpu_threads_are_unset() {
        for (cpu, staging, threads) in
            [("", "2", Some(2)), ("5", "1", Some(5)), ("Auto", "2", None)]
        {
            let env = [("INFINICCL_CPU_THREADS", cpu), ("INFINICCL_STAGING_THREADS", staging)];
            assert_eq!(Settings::read(&Env::of(&env)).unwrap().cpu_threads, threads);
        }
    }

    #[test]
    fn a_malformed_value_names_the_variable_and_what_it_accepts() {
        let timeouts = ["0", "-1", "10s", "nan", "inf", "1e30"];
        let cases = timeouts.map(|value| ("INFINICCL_TIMEOUT", value, "seconds"));
        let words = [
            ("INFINICCL_BACKEND", "gloo", "native"),
            ("INFINICCL_SIMD", "sse", "avx2"),
            ("INFINICCL_DEVICE", "tpu", "metax"),
            ("INFINICCL_DEVICE", "nvidia:-1", "nvidia:1"),
            ("INFINICCL_OFI_TX_MUX_ENDPOINTS", "0", "from 1"),
            ("INFINICCL_OFI_STX_MAX", "-1", "from 0"),
            ("INFINICCL_STALL_WARNING", "0.5", "from 1"),
            ("INFINICCL_TRACE_LIMIT", "0", "500M"),
            ("INFINICCL_CPU_THREADS", "0", "from 1 to 16"),
            ("INFINICCL_CPU_THREADS", "17", "auto"),
        ];
        for (name, value, accepted) in cases.into_iter().chain(words) {
            let error = Settings::read(&Env::of(&[(name, value)])).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidSetting);
            let text = error.to_string();
            assert!([name, value, accepted].iter().all(|part| text.contains(part)), "{text}");
        }
    }
}
