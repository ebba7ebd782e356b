//! `iccl-bench` as a program of its own.

fn main() -> std::process::ExitCode {
    iccl_cli::iccl_bench(&iccl_cli::command_line()).into()
}
