//! Writes and runs a C++ program that compares our declarations with a vendor's header.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

/// A parameter or a result is spelt as its size, followed by that of what it points to if that is a
/// number or a pointer.
const PRELUDE: &str = r#"
#include <cstddef>
#include <cstdio>
#include <type_traits>
#include <vector>

struct Shape { size_t size, target; };

template <class T> Shape shape() {
  using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (std::is_pointer_v<T> && std::is_scalar_v<Target>) return {sizeof(T), sizeof(Target)};
  else return {sizeof(T), 0};
}

template <class F> struct Shapes;
template <class Result, class... Parameters> struct Shapes<Result(Parameters...)> {
  static bool are(std::vector<Shape> ours) {
    std::vector<Shape> theirs = {shape<Parameters>()..., shape<Result>()};
    if (ours.size() != theirs.size()) return false;
    for (size_t at = 0; at < ours.size(); at++) {
      auto [size, target] = theirs[at];
      if (ours[at].size != size) return false;
      if (ours[at].target && target && ours[at].target != target) return false;
    }
    return true;
  }
};

static int failures;
static void expect(bool holds, const char *what) {
  if (!holds) failures++, std::printf("differs: %s\n", what);
}
"#;

/// The checks of one header.
pub(super) struct Program {
    head: String,
    body: String,
    directories: Vec<PathBuf>,
    /// The name and the size of each struct that is passed by value.
    structs: Vec<(&'static str, usize)>,
}

impl Program {
    /// `head` includes the header, which is under one of `directories`.
    pub(super) fn new(head: &str, directories: &[PathBuf]) -> Self {
        let (head, directories) = (head.into(), directories.into());
        Self { head, body: String::new(), directories, structs: Vec::new() }
    }

    /// `T` is the header's type `theirs`.
    pub(super) fn same_struct<T>(&mut self, theirs: &str) {
        self.structs.push((std::any::type_name::<T>(), size_of::<T>()));
        self.value(&format!("sizeof({theirs})"), size_of::<T>());
    }

    /// The C++ expression `theirs` gives `ours`.
    pub(super) fn value(&mut self, theirs: &str, ours: impl std::fmt::Display) {
        let what = format!("{theirs} is not {ours}");
        writeln!(self.body, "expect((long long)({theirs}) == {ours}LL, {what:?});").unwrap();
    }

    /// The header declares the symbol `name`, with the Rust type that is spelt `ours`.
    pub(super) fn function(&mut self, name: &str, ours: &str) {
        let (parameters, result) = ours.split_once('(').unwrap().1.rsplit_once(") -> ").unwrap();
        let types = parameters.split(", ").filter(|it| !it.is_empty()).chain([result]);
        let shapes = Vec::from_iter(types.map(|it| self.shape(it))).join(", ");
        let what = format!("{name} is not {ours}");
        // A macro of this name would lead to another symbol than the one that we look up.
        writeln!(self.body, "#undef {name}").unwrap();
        writeln!(self.body, "expect(Shapes<decltype({name})>::are({{{shapes}}}), {what:?});")
            .unwrap();
    }

    fn shape(&self, rust: &str) -> String {
        let size = |rust: &str| match rust {
            "i32" | "u32" => Some(4),
            "u64" | "usize" => Some(8),
            _ => (rust.starts_with('*') || rust.starts_with("unsafe extern")).then_some(8),
        };
        let of_struct = || self.structs.iter().find(|it| it.0 == rust).map(|it| it.1);
        let target = rust.strip_prefix("*mut ").and_then(size).unwrap_or(0);
        format!("{{{}, {target}}}", size(rust).or_else(of_struct).expect(rust))
    }

    /// The error has the differences, or the compiler's messages.
    pub(super) fn run(&self) -> Result<(), String> {
        let directory = tempfile::tempdir().unwrap();
        let (source, program) = (directory.path().join("check.cc"), directory.path().join("check"));
        let Self { head, body, .. } = self;
        let text = format!("{head}\n{PRELUDE}\nint main() {{\n{body}return failures != 0;\n}}\n");
        fs::write(&source, text).unwrap();
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-w", "-o"]).args([&program, &source]);
        compiler.args(self.directories.iter().map(|it| format!("-I{}", it.display())));
        output(&mut compiler).and_then(|_| output(&mut Command::new(program))).map(drop)
    }
}

/// What `command` prints, as an error if it fails.
pub(super) fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(printed) } else { Err(printed) }
}
