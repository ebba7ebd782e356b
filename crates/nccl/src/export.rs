//! Gives each function its two symbols.

/// Exports functions under their own names, and with the `p` in front by which a profiler reaches
/// them. A function without a return type has a body that gives an `Outcome`, and returns its code.
///
/// Every body may assume what `nccl.h` requires of the arguments.
macro_rules! export {
    () => {};
    (
        $(#[$doc:meta])*
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block
        $($rest:tt)*
    ) => {
        $crate::export::export! {
            $(#[$doc])*
            fn $name($($argument: $type),*) -> iccl_ffi::Status {
                $crate::result::entry(stringify!($name), || $body)
            }
            $($rest)*
        }
    };
    (
        $(#[$doc:meta])*
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $output:ty $body:block
        $($rest:tt)*
    ) => {
        $(#[$doc])*
        #[allow(clippy::too_many_arguments, reason = "the signatures are NCCL's")]
        const _: () = {
            // Neither symbol calls the other, which the loader might bind to another library.
            unsafe fn body($($argument: $type),*) -> $output $body

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $output {
                // SAFETY: the program passes what `nccl.h` requires.
                unsafe { body($($argument),*) }
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn for_profilers($($argument: $type),*) -> $output {
                // SAFETY: the profiler passes what `nccl.h` requires.
                unsafe { body($($argument),*) }
            }
        };
        $crate::export::export! { $($rest)* }
    };
}

pub(crate) use export;
