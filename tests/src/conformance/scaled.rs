//! The scales of scaled sums, and a case that has every type.

use comm::DataType::{self, F32};
use comm::ReduceOp::Sum;
use comm::{DeviceBuffer, Scale};
use fastrand::Rng;

use super::cases::{CollectiveSpec, run_alone};
use super::collective::{Collective, forms};
use super::memory::Location;
use super::number::{precision, to_bytes};
use super::{Checked, Suite, inputs, pick};

/// Every rank's scale in one call.
#[derive(Clone, Debug)]
pub(super) struct Scales {
    pub dtype: DataType,
    pub column: Vec<u64>,
}

/// This rank's scale, and the device memory that holds it, if any.
pub(super) struct OwnScale {
    pub scale: Scale,
    _memory: Option<DeviceBuffer<u8>>,
}

impl Scales {
    /// Draws the scales for elements of `dtype`.
    pub(super) fn draw(dtype: DataType, suite: &Suite<'_>, rng: &mut Rng) -> Self {
        let may_be_wider = precision(dtype).is_some() && dtype.size() < F32.size();
        let (dtype, ranks) =
            (if may_be_wider && rng.bool() { F32 } else { dtype }, suite.comm.size());
        let column = if suite.options.foreign_arithmetic {
            inputs::small(dtype, ranks, rng)
        } else {
            inputs::scales(dtype, ranks, rng)
        };
        Self { dtype, column }
    }

    /// The scale of `rank`. If its buffers are on a device, it chooses whether the scale is too.
    pub(super) fn own(&self, rank: usize, location: Location, rng: &mut Rng) -> OwnScale {
        let bytes = to_bytes(self.dtype, [self.column[rank]].into_iter());
        let mut memory = match location {
            Location::Device(device) if rng.bool() => {
                Some(DeviceBuffer::from_slice(device, &bytes).expect("there is room"))
            }
            _ => None,
        };
        // SAFETY: both addresses are of one element. The call owns the device memory, and nothing
        // writes it.
        let scale = unsafe {
            match &mut memory {
                Some(memory) => Scale::on_device(memory.as_mut_ptr().cast(), self.dtype),
                None => Scale::read(bytes.as_ptr().cast(), self.dtype),
            }
        };
        OwnScale { scale, _memory: memory }
    }
}

/// A short scaled sum of each type, in any form.
pub(super) fn every_type(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let forms = Vec::from_iter(forms().into_iter().filter(|form| form.kind.is_reduction()));
    DataType::ALL.iter().try_for_each(|&dtype| {
        let any = CollectiveSpec::any(pick(&forms, rng));
        let drawn = CollectiveSpec { arithmetic: Some((dtype, Sum)), ..any }.draw(suite, rng);
        let (count, scales) = (rng.usize(1..300), Some(Scales::draw(dtype, suite, rng)));
        run_alone(&Collective { count, scales, ..drawn }, suite, rng)
    })
}
