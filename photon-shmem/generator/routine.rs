//! A row of the table, and the routines that it stands for.

use crate::types::{NONE, Type};

/// A routine in all its types.
pub struct Row {
    /// As C declares it. `@` in its name stands for a type's name, and `TYPE` for the type.
    prototype: String,
    /// What Rust makes of it, given `routine`, `ctx`, the type `T` and the arguments.
    pub body: String,
    types: Vec<Type>,
    /// Whether it has forms that take a context first.
    pub has_contexts: bool,
    /// The name under which C11 and C++ choose among its forms.
    pub generic: Option<String>,
}

/// One function of the library.
pub struct Routine {
    pub name: String,
    pub result: String,
    /// Each as its type and its name.
    pub parameters: Vec<(String, String)>,
    pub is_variadic: bool,
    pub element: Type,
    pub takes_context: bool,
}

/// Parts `const int *name` into its type and its name.
fn declaration(text: &str) -> (String, String) {
    let (kind, name) = text.split_at(text.rfind([' ', '*']).map_or(0, |last| last + 1));
    (kind.trim().into(), name.into())
}

impl Row {
    pub fn new(prototype: impl Into<String>, body: impl Into<String>) -> Self {
        let (prototype, body) = (prototype.into(), body.into());
        Self { prototype, body, types: vec![NONE], has_contexts: false, generic: None }
    }

    /// Gives it these types. If their names follow `shmem_`, it is generic under the name without them.
    pub fn of(self, types: &[Type]) -> Self {
        let name = self.head().1;
        let generic = name.starts_with("shmem_@_").then(|| name.replace("@_", ""));
        Self { types: types.into(), generic, ..self }
    }

    pub fn generic(self, name: Option<&str>) -> Self {
        Self { generic: name.map(Into::into), ..self }
    }

    pub fn in_contexts(self) -> Self {
        Self { has_contexts: true, ..self }
    }

    fn head(&self) -> (String, String) {
        declaration(self.prototype.split('(').next().unwrap_or_default())
    }

    /// Its routines without a context, or those with one.
    pub fn forms(&self, takes_context: bool) -> impl Iterator<Item = Routine> {
        let types = if takes_context && !self.has_contexts { &[][..] } else { &self.types };
        let list = self.prototype.split(['(', ')']).nth(1).unwrap_or_default();
        let (result, name) = self.head();
        let name = if takes_context { name.replacen("shmem_", "shmem_ctx_", 1) } else { name };
        types.iter().map(move |&element| {
            let given = list.split(", ").filter(|text| !["void", "..."].contains(text));
            let parameters = takes_context.then_some("shmem_ctx_t ctx").into_iter().chain(given);
            Routine {
                name: name.replace('@', element.name),
                result: result.clone(),
                parameters: parameters.map(declaration).collect(),
                is_variadic: list.ends_with("..."),
                element,
                takes_context,
            }
        })
    }

    pub fn routines(&self) -> impl Iterator<Item = Routine> {
        self.forms(false).chain(self.forms(true))
    }
}
