//! Determines whether a call's buffers are in host memory or on this rank's device, and orders the
//! streams that use them. Buffers that are anywhere else are rejected.

use iccl_core::{ErrorDetail, Extent, Memory, Op, Operand, Result, Stream, Vendor};
use iccl_device::{Device, MemoryType};

use crate::Scale;
use crate::buffer::Region;

/// What a buffer's type tells about the memory that it is in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MemoryHint {
    Host,
    /// The buffer is a raw pointer, so only the device runtime can tell.
    Unknown,
    /// The caller has stated that the buffer is on the rank's device.
    RankDevice,
    /// The buffer is in a CUDA context other than the primary one, whose streams we cannot use.
    #[cfg(feature = "cuda")]
    OtherContext,
    /// The buffer is on this device. If it has a `stream`, it is used and freed in that stream's
    /// order.
    Device {
        vendor: Vendor,
        index: u32,
        stream: Option<Stream>,
    },
}

impl MemoryHint {
    #[inline]
    pub(crate) fn stream(self) -> Option<Stream> {
        if let Self::Device { stream, .. } = self { stream } else { None }
    }
}

/// Resolves [`MemoryHint`]s to memory types for one rank.
#[derive(Clone, Copy)]
pub(crate) struct MemoryResolver {
    pub device: Option<Device>,
    /// The memory type to assume if the runtime cannot tell, from `INFINICCL_POINTERS`.
    pub pointers: Memory,
}

/// Orders a call on `call_stream` with the other uses of buffers that have streams of their own.
///
/// Call [`Self::begin`] before the call is enqueued and [`Self::end`] after it. Then locate the
/// buffers again, which makes cudarc record the call as their latest use.
pub(crate) struct StreamDependency<const N: usize = 2> {
    pub device: Device,
    pub call_stream: Stream,
    pub buffer_streams: [Option<Stream>; N],
}

impl<const N: usize> StreamDependency<N> {
    fn other_streams(&self) -> impl Iterator<Item = Stream> {
        self.buffer_streams
            .into_iter()
            .flatten()
            .filter(|&buffer_stream| buffer_stream != self.call_stream)
    }

    /// Makes the call's stream wait for the earlier work on the buffers' streams.
    pub(crate) fn begin(self) -> Result<Self> {
        for buffer_stream in self.other_streams() {
            self.device.enter()?.order(buffer_stream, self.call_stream)?;
        }
        Ok(self)
    }

    /// Makes the buffers' streams wait for the call.
    pub(crate) fn end(&self) {
        for buffer_stream in self.other_streams() {
            // This fails only on a broken device. Even then the buffers must not be freed while the
            // call runs, so fall back to waiting for the device.
            _ = self.device.enter().and_then(|current| {
                current.order(self.call_stream, buffer_stream).or_else(|_| current.synchronize())
            });
        }
    }
}

impl MemoryResolver {
    /// Whether both buffers are known to be in host memory without asking the device runtime.
    #[inline(always)]
    pub(crate) fn is_known_host(&self, (input, output): (Region, Region)) -> bool {
        let is_host = |hint| match hint {
            MemoryHint::Host => true,
            MemoryHint::Unknown => self.device.is_none(),
            _ => false,
        };
        is_host(input.hint) && is_host(output.hint)
    }

    /// Sets the memory type, the stream and the scale of `op`, which `rank` has built from `input`
    /// and `output`.
    #[inline(never)]
    pub(crate) fn resolve(
        &self,
        mut op: Op,
        (input, output): (Region, Region),
        rank: usize,
        in_place: bool,
        stream: Option<Stream>,
        scale: Option<Scale>,
    ) -> Result<(Op, Option<StreamDependency>)> {
        let extents = op.extents(rank);
        let names = if in_place { ["buffer"; 2] } else { ["input", "output"] };
        let locate = |name, extent, operand: &Operand, region: Region| {
            let is_used = extent != Extent::Unused && !operand.address.is_null();
            is_used.then(|| self.locate(name, region, "this rank")).transpose()
        };
        let read = locate(names[0], extents.0, &op.input, input)?;
        let is_one_buffer = read.is_some() && input.address == output.address;
        let written =
            if is_one_buffer { read } else { locate(names[1], extents.1, &op.output, output)? };
        let Some(device) = self.device.filter(|_| !self.is_known_host((input, output))) else {
            scale.map_or(Ok(()), |scale| scale.apply(&mut op, *self))?;
            return Ok((op, None));
        };
        op.memory = match (read, written) {
            (Some(read), Some(written)) if read != written => {
                let [host, other] = if read == Memory::Host { names } else { [names[1], names[0]] };
                let problem =
                    format!("is in host memory, but must be on {device} as the {other} is");
                return Err(ErrorDetail::argument(host, problem));
            }
            // A call without data is treated as a device call, so that it does not block.
            _ => read.or(written).unwrap_or(Memory::Device),
        };
        scale.map_or(Ok(()), |scale| scale.apply(&mut op, *self))?;
        let mut buffer_streams = [output.hint.stream(), input.hint.stream()];
        op.stream = stream.or(buffer_streams[0]).or(buffer_streams[1]).unwrap_or_default();
        if stream.is_none() && buffer_streams != [None; 2] {
            // The program uses a buffer without a stream of its own on the default stream.
            for (buffer_stream, memory) in buffer_streams.iter_mut().zip([written, read]) {
                *buffer_stream = buffer_stream.or(memory.map(|_| Stream::default()));
            }
        }
        let needs_ordering = op.memory == Memory::Device && buffer_streams != [None; 2];
        if !needs_ordering {
            return Ok((op, None));
        }
        let dependency =
            StreamDependency { device, call_stream: op.stream, buffer_streams }.begin()?;
        Ok((op, Some(dependency)))
    }

    /// Returns the memory type of the argument `name`. An error refers to the device's user as
    /// `who`.
    pub(crate) fn locate(&self, name: &'static str, region: Region, who: &str) -> Result<Memory> {
        let Region { address, dtype, hint, .. } = region;
        let elsewhere = |there: String| {
            let here = self.device.map_or("has no device".into(), |it| format!("is on {it}"));
            Err(ErrorDetail::argument(
                name,
                format!("at {address:p} is on {there}, but {who} {here}"),
            ))
        };
        let memory = match (hint, self.device) {
            (MemoryHint::Host, _) | (MemoryHint::Unknown, None) => Memory::Host,
            #[cfg(feature = "cuda")]
            (MemoryHint::OtherContext, _) => {
                return Err(ErrorDetail::argument(
                    name,
                    "is in a CUDA context that is not its device's primary one",
                ));
            }
            (MemoryHint::RankDevice, None) => return elsewhere("a device".into()),
            (MemoryHint::RankDevice, Some(_)) => Memory::Device,
            (MemoryHint::Device { vendor, index, .. }, own) => {
                if own.is_none_or(|own| (own.vendor(), own.index()) != (vendor, index as usize)) {
                    return elsewhere(format!("{vendor}:{index}"));
                }
                Memory::Device
            }
            (MemoryHint::Unknown, Some(own)) => match own.enter()?.memory_type(address) {
                MemoryType::Device(Some(index)) if index != own.index() => {
                    return elsewhere(format!("{}:{index}", own.vendor()));
                }
                MemoryType::Device(_) => Memory::Device,
                MemoryType::Host => Memory::Host,
                MemoryType::Unknown => self.pointers,
            },
        };
        if memory == Memory::Device && !address.addr().is_multiple_of(dtype.size()) {
            let problem = format!("at {address:p} is on a device, so must be aligned for {dtype}");
            return Err(ErrorDetail::argument(name, problem));
        }
        Ok(memory)
    }
}
