//! The table of vendors' libraries: their names, and the reductions that each supports.

use std::ffi::c_int;
use std::path::Path;

use iccl_core::DataType::{self, *};
use iccl_core::{PerVendor, ReduceOp, Vendor};
use nccl_sys::{cncl, hccl, nccl};

/// Which vendor's collective library a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CclFlavor {
    /// NVIDIA's, and those of Iluvatar and T-Head, which have its names.
    Nccl,
    /// AMD's, and Hygon's, which has its names.
    Rccl,
    /// MetaX's MCCL.
    Metax,
    /// MetaX's, as its HPCC toolkit renames it.
    MetaxHpcc,
    /// Moore Threads' MCCL.
    Moore,
    /// Cambricon's.
    Cncl,
    /// Ascend's HCCL.
    Ascend,
}

/// Which of the interfaces in `nccl_sys` a library has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApiKind {
    Nccl,
    Cncl,
    Hccl,
}

pub(crate) struct FlavorSpec {
    pub name: &'static str,
    pub prefix: &'static str,
    /// The name, after the prefix, of a function that another vendor's file of the same name lacks.
    pub marker: Option<&'static str>,
    pub api_kind: ApiKind,
    /// Types that the interface has, but that not all of the vendor's devices can reduce.
    unreliable: &'static [DataType],
}

impl CclFlavor {
    /// The library for `vendor`'s devices, whose runtime was loaded from the file `runtime`.
    pub fn of(vendor: Vendor, runtime: &Path) -> Self {
        let flavors = PerVendor {
            nvidia: Self::Nccl,
            metax: if runtime.ends_with("libhcruntime.so") { Self::MetaxHpcc } else { Self::Metax },
            iluvatar: Self::Nccl,
            moore: Self::Moore,
            cambricon: Self::Cncl,
            rocm: Self::Rccl,
            ascend: Self::Ascend,
            hygon: Self::Rccl,
            thead: Self::Nccl,
        };
        flavors.of(vendor)
    }

    /// The name of the library's file.
    pub fn file(self) -> &'static str {
        match self {
            Self::Nccl => "libnccl.so.2",
            Self::Rccl => "librccl.so.1",
            Self::Metax => "libmccl.so",
            Self::MetaxHpcc | Self::Ascend => "libhccl.so",
            Self::Moore => "libmccl.so.2",
            Self::Cncl => "libcncl.so",
        }
    }

    pub(crate) fn spec(self) -> FlavorSpec {
        let like_nccl = |name, prefix, marker| FlavorSpec {
            name,
            prefix,
            marker,
            api_kind: ApiKind::Nccl,
            unreliable: &[],
        };
        match self {
            Self::Nccl => like_nccl("NCCL", "nccl", None),
            Self::Rccl => like_nccl("RCCL", "nccl", None),
            Self::Metax => like_nccl("MCCL", "mccl", Some("CommMcDevice")),
            // Ascend's `libhccl.so` spells its prefix `Hccl`.
            Self::MetaxHpcc => like_nccl("HCCL", "hccl", Some("AllReduce")),
            Self::Moore => FlavorSpec {
                unreliable: &[Bf16],
                ..like_nccl("MCCL", "mccl", Some("CommMuDevice"))
            },
            Self::Cncl => FlavorSpec { api_kind: ApiKind::Cncl, ..like_nccl("CNCL", "cncl", None) },
            Self::Ascend => FlavorSpec {
                api_kind: ApiKind::Hccl,
                unreliable: &[U8],
                ..like_nccl("HCCL", "Hccl", None)
            },
        }
    }
}

/// The release of NCCL that added `bf16` and averages.
const BF16_AND_AVG: u32 = 2_10_00;

impl FlavorSpec {
    /// The library's numbers for `dtype` and `op`, if it may be given that reduction.
    #[inline]
    pub(crate) fn reduction(
        &self,
        version: u32,
        dtype: DataType,
        op: ReduceOp,
    ) -> Option<(c_int, c_int)> {
        let is_old = self.api_kind == ApiKind::Nccl && version < BF16_AND_AVG;
        if self.unreliable.contains(&dtype) || is_old && dtype == Bf16 {
            return None;
        }
        let is_float = dtype.is_float();
        let op = match op {
            ReduceOp::Sum => nccl_sys::SUM,
            ReduceOp::Prod if self.api_kind == ApiKind::Hccl && matches!(dtype, I16 | Bf16) => {
                return None;
            }
            ReduceOp::Prod => nccl_sys::PROD,
            // On floats, these may drop a NaN, as C's `fmax` does.
            ReduceOp::Max if !is_float => nccl_sys::MAX,
            ReduceOp::Min if !is_float => nccl_sys::MIN,
            // A sum of integers would wrap before it is divided.
            ReduceOp::Avg if is_float && self.api_kind == ApiKind::Nccl && !is_old => nccl::AVG,
            _ => return None,
        };
        Some((self.api_kind.dtype(dtype)?, op))
    }
}

impl ApiKind {
    /// The library's number for `dtype`, if it has one.
    #[inline]
    pub(crate) fn dtype(self, dtype: DataType) -> Option<c_int> {
        let (nccl, cncl, hccl) = match dtype {
            I8 => (Some(nccl::dtype::I8), Some(cncl::dtype::I8), Some(hccl::dtype::I8)),
            I16 => (None, Some(cncl::dtype::I16), Some(hccl::dtype::I16)),
            I32 => (Some(nccl::dtype::I32), Some(cncl::dtype::I32), Some(hccl::dtype::I32)),
            I64 => (Some(nccl::dtype::I64), Some(cncl::dtype::I64), Some(hccl::dtype::I64)),
            U8 => (Some(nccl::dtype::U8), Some(cncl::dtype::U8), Some(hccl::dtype::U8)),
            U16 => (None, Some(cncl::dtype::U16), None),
            U32 => (Some(nccl::dtype::U32), Some(cncl::dtype::U32), None),
            U64 => (Some(nccl::dtype::U64), Some(cncl::dtype::U64), None),
            F16 => (Some(nccl::dtype::F16), Some(cncl::dtype::F16), Some(hccl::dtype::F16)),
            Bf16 => (Some(nccl::dtype::BF16), Some(cncl::dtype::BF16), Some(hccl::dtype::BF16)),
            F32 => (Some(nccl::dtype::F32), Some(cncl::dtype::F32), Some(hccl::dtype::F32)),
            F64 => (Some(nccl::dtype::F64), None, None),
            // NCCL has the 8-bit floats, but rounds after every step, which leaves little of a sum.
            _ => (None, None, None),
        };
        match self {
            Self::Nccl => nccl,
            Self::Cncl => cncl,
            Self::Hccl => hccl,
        }
    }
}

#[cfg(test)]
mod tests {
    use iccl_core::ReduceOp::*;

    use super::*;

    fn reduced(flavor: CclFlavor, version: u32, op: ReduceOp) -> Vec<DataType> {
        let reduces = |&dtype: &DataType| flavor.spec().reduction(version, dtype, op).is_some();
        DataType::ALL.iter().copied().filter(reduces).collect()
    }

    #[test]
    fn each_metax_toolkit_has_its_own_library() {
        let file = |runtime| CclFlavor::of(Vendor::Metax, Path::new(runtime)).file();
        assert_eq!(file("/opt/maca/lib/libmcruntime.so"), "libmccl.so");
        assert_eq!(file("/opt/hpcc/lib/libhcruntime.so"), "libhccl.so");
        assert_eq!(file("libhcruntime.so"), "libhccl.so");
    }

    #[test]
    fn only_floats_are_averaged() {
        assert_eq!(reduced(CclFlavor::Nccl, 2_28_03, Avg), [F16, Bf16, F32, F64]);
        assert_eq!(reduced(CclFlavor::Moore, 2_11_04, Avg), [F16, F32, F64]);
        assert_eq!(reduced(CclFlavor::Cncl, 3_00_00, Avg), []);
    }

    #[test]
    fn only_integers_are_compared() {
        assert_eq!(reduced(CclFlavor::Nccl, 2_28_03, Max), [I8, I32, I64, U8, U32, U64]);
        assert_eq!(reduced(CclFlavor::Cncl, 1_25_00, Min), [I8, I16, I32, I64, U8, U16, U32, U64]);
    }

    #[test]
    fn an_old_nccl_has_neither_bf16_nor_averages() {
        assert_eq!(
            reduced(CclFlavor::Nccl, 2_09_09, Sum),
            [I8, I32, I64, U8, U32, U64, F16, F32, F64]
        );
        assert_eq!(reduced(CclFlavor::Nccl, 2_09_09, Avg), []);
    }

    #[test]
    fn hccl_is_given_what_every_device_that_can_abort_a_stream_reduces() {
        assert_eq!(reduced(CclFlavor::Ascend, 0, Sum), [I8, I16, I32, I64, F16, Bf16, F32]);
        assert_eq!(reduced(CclFlavor::Ascend, 0, Prod), [I8, I32, I64, F16, F32]);
        assert_eq!(reduced(CclFlavor::Ascend, 0, Avg), []);
    }

    #[test]
    fn each_api_has_its_own_numbers() {
        assert_eq!(CclFlavor::Metax.spec().reduction(2_16_05, Bf16, Avg), Some((9, 4)));
        assert_eq!(CclFlavor::Cncl.spec().reduction(1_25_00, Bf16, Prod), Some((0x11, 1)));
        assert_eq!(CclFlavor::Cncl.spec().reduction(1_25_00, U16, Min), Some((0x31, 3)));
        assert_eq!(CclFlavor::Cncl.spec().reduction(1_25_00, F64, Sum), None);
    }
}
