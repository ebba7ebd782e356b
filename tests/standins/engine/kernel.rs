//! Modules and launches. No code is compiled: a kernel is known by its name.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use crate::argument::{Argument, Arguments};
use crate::error::{ApiError, HANDLE, NOT_FOUND, Outcome, VALUE, require};
use crate::queue::Work;
use crate::slots::Slot;
use crate::state::State;
use crate::{counters, device, poison, reduce, replay, scale};

struct Kernel {
    name: &'static str,
    /// The size of a block, if the kernel depends on it.
    threads: Option<usize>,
    /// Checks and copies the parameters, for a device.
    prepare: fn(&State, usize, Argument) -> Outcome<Work>,
}

const KERNELS: &[Kernel] = &[
    Kernel { name: "iccl_fold", threads: Some(256), prepare: reduce::prepare },
    Kernel { name: "iccl_fill", threads: None, prepare: reduce::fill },
    Kernel { name: "iccl_scale", threads: Some(256), prepare: scale::prepare },
    Kernel { name: "iccl_stamp", threads: Some(256), prepare: poison::stamp },
    Kernel { name: "iccl_check", threads: Some(256), prepare: poison::check },
    Kernel { name: "iccl_begin", threads: Some(256), prepare: replay::begin },
    Kernel { name: "slow_fill", threads: None, prepare: slow_fill },
];

pub(crate) struct Module {
    device: usize,
    image: String,
}

pub(crate) struct Function {
    module: usize,
    kernel: &'static Kernel,
    is_loaded: bool,
}

impl State {
    pub(crate) fn load_module(&mut self, image: String) -> Outcome<usize> {
        Ok(self.modules.add(Module { device: device::current()?, image }))
    }

    pub(crate) fn get_function(&mut self, module: usize, name: &str) -> Outcome<usize> {
        let image = &self.modules.get(module)?.image;
        let kernel = KERNELS.iter().find(|kernel| kernel.name == name && image.contains(name));
        let kernel = kernel.ok_or(ApiError(NOT_FOUND, "the image or the stand-in lacks it"))?;
        let is_same = |it: &Function| it.module == module && it.kernel.name == name;
        let known = self.functions.0.iter().find(|it| is_same(it.1)).map(|it| *it.0);
        Ok(known
            .unwrap_or_else(|| self.functions.add(Function { module, kernel, is_loaded: false })))
    }

    pub(crate) fn launch(&mut self, arguments: Arguments) -> Outcome {
        let [handle, gx, gy, gz, bx, by, bz, _, stream, _, extra, _] =
            arguments.map(Argument::word);
        let (device, key) = (device::current()?, self.current_stream(stream)?);
        let Function { module, kernel, .. } = *self.functions.get(handle)?;
        require(self.modules.get(module)?.device == device, HANDLE, "it is another device's")?;
        let is_line = gx > 0 && (1..=1024).contains(&bx) && [gy, gz, by, bz] == [1; 4];
        require(
            is_line && kernel.threads.is_none_or(|it| it == bx),
            VALUE,
            "a wrong grid or block",
        )?;
        require(extra == 0, VALUE, "`extra` is not modelled")?;
        let work = (kernel.prepare)(self, device, arguments[9])?;
        // The driver loads code lazily, and stops the device to do so.
        if !mem::replace(&mut self.functions.get(handle)?.is_loaded, true) {
            self.drain();
        }
        let counted = move || {
            counters::add(Slot::KernelLaunches, 1);
            work();
        };
        self.submit(key, Arc::new(counted))
    }
}

/// `slow_fill(float* out, float value, u64 count, u64 nanoseconds)` sleeps, and then fills.
fn slow_fill(state: &State, device: usize, parameters: Argument) -> Outcome<Work> {
    let [out, value, count, nanoseconds] = parameters.get::<[Argument; 4]>()?;
    let (out, value, count): (usize, [u8; 4], usize) = (out.get()?, value.get()?, count.get()?);
    let out = (count > 0).then(|| state.mapped_span(device, out, count.saturating_mul(4), 4));
    let (out, delay) = (out.transpose()?, Duration::from_nanos(nanoseconds.get()?));
    Ok(Arc::new(move || {
        thread::sleep(delay);
        // SAFETY: the stream has reached the work that owns the span, which uses it only here.
        let bytes = out.as_ref().and_then(|out| unsafe { out.bytes() });
        bytes.unwrap_or_default().as_chunks_mut().0.fill(value);
    }))
}
