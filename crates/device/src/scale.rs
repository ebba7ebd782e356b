//! Our kernel for the products of a scaled sum on NVIDIA's GPUs, which are bit-identical to the
//! CPU's.

use iccl_core::{Conversion, DataType, RawScale, Result, ScaleSource, Stream};

use crate::{DeviceGuard, Kernel, KernelArg, Module};

static MODULE: Module<ScaleKernel> =
    Module::new(if cfg!(feature = "cuda") { include_str!("../kernels/scale.ptx") } else { "" });

const MAX_BLOCKS: usize = 4096;

/// How many elements a thread takes at a time.
const BATCH: usize = 8;

/// The kernel, loaded on one device.
pub struct ScaleKernel(Kernel);

impl ScaleKernel {
    /// The kernel for the current device. The first call waits for the device.
    pub fn load(current: &DeviceGuard) -> Result<&'static Self> {
        // SAFETY: with a count of 0 and no address of a scale, the kernel accesses no memory.
        MODULE.load(current, |loader| unsafe { loader.warm_up(c"iccl_scale") }.map(Self))
    }

    /// Enqueues the multiplication of elements of `dtype` by `scale`. The products have the
    /// [product type](DataType::product_type), and the scale has one of those two types.
    ///
    /// # Safety
    ///
    /// The kernel was loaded on the current device. Until the stream has passed it, the source and
    /// the scale are readable, and the destination is writable and overlaps neither. All three are
    /// aligned for their elements.
    pub unsafe fn run(
        &self,
        current: &DeviceGuard,
        Conversion { from, to, count }: Conversion,
        dtype: DataType,
        scale: RawScale,
        stream: Stream,
    ) -> Result<()> {
        let (value, address) = match scale.source() {
            ScaleSource::Value(bytes) => (u64::from_le_bytes(bytes), std::ptr::null_mut()),
            ScaleSource::Device(address) => (0, address),
        };
        let [dtype, scale_type] = [dtype as u32, scale.dtype() as u32];
        let arguments = [
            KernelArg::of(&to),
            KernelArg::of(&from),
            KernelArg::of(&count),
            KernelArg::of(&dtype),
            KernelArg::of(&value),
            KernelArg::of(&address),
            KernelArg::of(&scale_type),
        ];
        let blocks = count.div_ceil(BATCH * Kernel::THREADS).min(MAX_BLOCKS);
        // SAFETY: the arguments have the types of `iccl_scale`, and the caller keeps their memory
        // valid until the stream has passed the kernel.
        unsafe { self.0.launch(current, blocks, &arguments, stream) }
    }
}
