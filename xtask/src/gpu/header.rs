//! Holds the runtime's declarations of cuBLASLt and NCCL, and the stand-ins', to NVIDIA's headers.
//!
//! Each constant, structure and function in their Rust source becomes assertions for the C++ compiler.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::rig::Rig;
use crate::verdict::Verdict;
use crate::{process, workspace};

/// A header, and our declarations of it.
struct Library {
    header: &'static str,
    /// What the names of its functions start with, and those of its constants.
    prefixes: [&'static str; 2],
    sources: [(&'static str, &'static [&'static str]); 2],
    /// One of each kind, which must not pass.
    mistakes: [(&'static str, &'static str); 3],
}

const CUBLASLT: Library = Library {
    header: "cublasLt.h",
    prefixes: ["cublasLt", "CU"],
    sources: [
        ("the runtime", &["crates/cuda-runtime/src/blas/sys.rs"]),
        ("the stand-in", &["xtask/simulated-cuda/src/blas/sys.rs", "xtask/simulated-cuda/src/blas/entry.rs"]),
    ],
    mistakes: [("= 68;", "= 69;"), ("[i32; 4]", "[i32; 6]"), (" i64", " i32")],
};

const NCCL: Library = Library {
    header: "nccl.h",
    prefixes: ["nccl", "nccl"],
    sources: [
        ("the runtime", &["crates/cuda-runtime/src/nccl/sys.rs"]),
        ("the stand-in", &["xtask/simulated-cuda/src/nccl.rs"]),
    ],
    mistakes: [("= 7;", "= 8;"), ("[u8; 128]", "[u8; 64]"), (" usize,", " i32,")],
};

const INCLUDE: &str = "targets/x86_64-linux/include";

const PRELUDE: &str = "#include <tuple>
#include <type_traits>
template <class R, class... A> std::tuple<R, A...> parts(R (*)(A...));
#define PARTS(f) decltype(parts(&f))
#define PART(f, i) std::tuple_element_t<i, PARTS(f)>
template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
template <class P, class T, class E = std::remove_pointer_t<P>>
constexpr bool points_to = std::is_convertible_v<T *, P> ||
    std::is_pointer_v<P> && alike<std::conditional_t<std::is_enum_v<E>, E, char[3]>, T>;
";

pub fn check(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    CUBLASLT.check(rig, &rig.inspection.join(INCLUDE), verdict)
}

/// `folder` holds `nccl.h`.
pub fn check_nccl(rig: &Rig<'_>, folder: &Path, verdict: &mut Verdict) -> Result<()> {
    NCCL.check(rig, folder, verdict)
}

impl Library {
    fn check(&self, rig: &Rig<'_>, folder: &Path, verdict: &mut Verdict) -> Result<()> {
        let (header, compile) = (self.header, |source: &str| self.compile(rig, folder, source));
        for (owner, paths) in self.sources {
            let source = paths
                .iter()
                .map(|path| fs::read_to_string(workspace::path(path)))
                .collect::<Result<String, _>>()?;
            let count = compile(&source).with_context(|| format!("{owner} departs from {header}"))?;
            let caught =
                self.mistakes.iter().all(|(right, wrong)| compile(&source.replace(right, wrong)).is_err());
            verdict
                .check(caught, format!("{header}: {count} assertions on {owner} hold, and mistakes do not"));
        }
        Ok(())
    }

    /// Returns how many assertions hold.
    fn compile(&self, rig: &Rig<'_>, folder: &Path, source: &str) -> Result<usize> {
        let (path, assertions) = (rig.folder()?.join("assertions.cpp"), assertions(source, self.prefixes)?);
        let lines: String = assertions.iter().map(|claim| format!("static_assert({claim});\n")).collect();
        fs::write(&path, format!("#include <{}>\n{PRELUDE}{lines}", self.header))?;
        let mut compiler = Command::new("c++");
        compiler.arg("-isystem").arg(folder).arg("-isystem").arg(rig.tools.join(INCLUDE));
        process::run(compiler.args(["-std=c++17", "-fsyntax-only"]).arg(path)).map(|_| assertions.len())
    }
}

/// The header's names of our structures. One with a name of its own gives the header's in its doc comment.
type Structures<'a> = HashMap<&'a str, &'a str>;

fn assertions(source: &str, [functions, constants]: [&str; 2]) -> Result<Vec<String>> {
    let (mut claims, mut structures) = (Vec::new(), Structures::new());
    for constant in source.lines().filter_map(|line| line.strip_prefix("pub const ")?.strip_prefix(constants))
    {
        let (name, value) = constant.split_once(':').zip(constant.split_once('=')).context("a constant")?;
        claims.push(format!("{constants}{} =={}", name.0, value.1.trim_end_matches(';')));
    }
    for (start, _) in source.match_indices("#[repr(C)]") {
        let (before, after) = source.split_at(start);
        let (name, fields) =
            between(after, "struct ", "}").and_then(|it| it.split_once(" {")).context("a structure")?;
        let theirs = before.lines().last().and_then(|line| between(line, "/// `", "`")).unwrap_or(name);
        structures.insert(name, theirs);
        let mut end = "0".to_owned();
        for (field, kind) in fields.split(',').filter_map(|field| field.split_once(": ")) {
            let (field, kind) = (field.trim().trim_start_matches("pub "), value_type(kind, &structures)?);
            claims.push(format!("alike<decltype({theirs}::{field}), {kind}>"));
            claims.push(format!("offsetof({theirs}, {field}) == {end}"));
            end += &format!(" + sizeof({kind})");
        }
        claims.push(format!("sizeof({theirs}) == {end}"));
    }
    // A function is defined, or listed for the runtime's macro, which makes it return a status.
    for (start, _) in source.match_indices(&format!(" {functions}")) {
        let (name, rest) = source[start + 1..].split_once('(').unwrap_or_default();
        let Some((parameters, rest)) =
            rest.split_once(')').filter(|_| name.chars().all(char::is_alphanumeric))
        else {
            continue;
        };
        let result = rest.strip_prefix(" -> ").and_then(|rest| rest.split(' ').next()).unwrap_or("i32");
        let parameters = parameters.split(',').filter_map(|it| it.rsplit(": ").next()).map(str::trim);
        let parts: Vec<_> = [result].into_iter().chain(parameters.filter(|kind| !kind.is_empty())).collect();
        claims.push(format!("std::tuple_size_v<PARTS({name})> == {}", parts.len()));
        for (index, kind) in parts.into_iter().enumerate() {
            claims.push(passes_as(kind, &format!("PART({name}, {index})"), &structures)?);
        }
    }
    Ok(claims)
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

fn value_type(kind: &str, structures: &Structures<'_>) -> Result<String> {
    if let Some((element, count)) = between(kind, "[", "]").and_then(|array| array.split_once("; ")) {
        return Ok(format!("{}[{count}]", value_type(element, structures)?));
    }
    let known = match kind {
        "u8" => "char",
        "i32" | "u32" => "int32_t",
        "i64" | "u64" | "usize" => "int64_t",
        "f32" => "float",
        _ if structures.contains_key(kind) => structures[kind],
        _ => bail!("the type `{kind}` has no counterpart here"),
    };
    Ok(known.into())
}

/// That our `kind` is passed as the header's `theirs` is. A card's address, or a handle, may be an integer.
fn passes_as(kind: &str, theirs: &str, structures: &Structures<'_>) -> Result<String> {
    if !kind.starts_with(['*', '&']) && !kind.starts_with("Option<") && kind != "Opaque" {
        return Ok(format!("alike<{theirs}, {}>", value_type(kind, structures)?));
    }
    let target = kind.trim_end_matches('>').rsplit([' ', '&', '<']).next().unwrap_or_default();
    Ok(match value_type(target, structures) {
        Ok(target) if target != "int64_t" => format!("points_to<{theirs}, {target}>"),
        _ => format!("std::is_pointer_v<{theirs}>"),
    })
}
