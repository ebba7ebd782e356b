//! The device that holds a rank's buffers.

use std::fmt;
use std::str::FromStr;

use iccl_bootstrap::Launch;
use iccl_core::settings::DeviceChoice;
use iccl_core::{Error, ErrorDetail, Result, Vendor};
use iccl_device::Runtime;

/// An accelerator, such as a GPU, or the CPU. It is parsed and displayed as it is written in
/// `INFINICCL_DEVICE`, for example `nvidia:0` or `cpu`.
#[doc(alias = "GPU")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(pub(crate) Option<iccl_device::Device>);

impl Device {
    /// The CPU, whose buffers are in host memory.
    pub const CPU: Self = Self(None);

    /// Opens the accelerator that has the number `index` in `vendor`'s runtime in this process.
    ///
    /// # Errors
    ///
    /// Fails as [`Self::count`] does, and if `index` is out of range.
    pub fn new(vendor: Vendor, index: usize) -> Result<Self> {
        Ok(Self(Some(iccl_device::Device::open(Runtime::of(vendor)?, index)?)))
    }

    /// Returns how many of `vendor`'s accelerators are visible to this process.
    ///
    /// # Errors
    ///
    /// Fails if there are none. The error says which cargo feature, library or symbol is missing,
    /// and where it was looked for.
    #[doc(alias = "cudaGetDeviceCount")]
    pub fn count(vendor: Vendor) -> Result<usize> {
        Ok(Runtime::of(vendor)?.device_count())
    }

    /// Returns the device's vendor, or `None` for the CPU.
    pub fn vendor(self) -> Option<Vendor> {
        self.0.map(iccl_device::Device::vendor)
    }

    /// Returns the device's number in this process, or `None` for the CPU.
    pub fn index(self) -> Option<usize> {
        self.0.map(iccl_device::Device::index)
    }

    /// Makes this the calling thread's current device, as `cudaSetDevice` does. For the CPU, this
    /// does nothing.
    ///
    /// # Errors
    ///
    /// Fails if the vendor's runtime returns an error.
    #[doc(alias = "cudaSetDevice")]
    pub fn make_current(self) -> Result<()> {
        self.0.map_or(Ok(()), iccl_device::Device::make_current)
    }

    /// Blocks until all of this process's streams on the device are idle.
    #[doc(alias = "cudaDeviceSynchronize")]
    pub fn synchronize(self) -> Result<()> {
        self.0.map_or(Ok(()), |device| device.enter()?.synchronize())
    }
}

/// Opens the device that a value of `INFINICCL_DEVICE` names. `auto` is a device of whichever vendor
/// this build finds, or else the CPU. Without a number, the processes of a host get the devices
/// round-robin, by their [local ranks](crate::World::local_rank), or by their ranks if the launcher
/// gives none.
///
/// ```
/// use comm::{Config, Device};
///
/// let device: Device = "cpu".parse()?;
/// let world = Config::new().device(device).world()?;
/// assert_eq!(world.device().to_string(), "cpu");
/// assert!("gpu".parse::<Device>().is_err());
/// # Ok::<(), comm::Error>(())
/// ```
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (choice, index) = DeviceChoice::parse(text).ok_or_else(|| {
            let problem = format!("is {text:?}, but must be {}", DeviceChoice::syntax());
            ErrorDetail::argument("device", problem)
        })?;
        let Some(runtime) = Runtime::choose(choice)? else { return Ok(Self::CPU) };
        let index = match index {
            Some(index) => index,
            None => {
                let launch = Launch::peek()?;
                launch.local_rank.unwrap_or(launch.rank) % runtime.device_count()
            }
        };
        Self::new(runtime.vendor(), index)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or("cpu".into(), |device| device.to_string()).fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
