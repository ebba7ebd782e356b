//! `icclrun` as a program of its own.

fn main() -> std::process::ExitCode {
    iccl_cli::icclrun(&iccl_cli::command_line()).into()
}
