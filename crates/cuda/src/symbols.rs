//! Tables of C functions, each taken from one library that we opened.
//!
//! cudarc gives the types. Its own loader is not used, since it prefers any `libcuda.so` or `libnvrtc.so` on
//! the loader's path, which may be the toolkit's stub or an old release, to the library that was chosen.

/// Defines a struct with a method for each function. One that the library lacks returns `$missing`.
///
/// A name after `or` is tried if the first is absent. The compiler checks each signature against cudarc's.
macro_rules! function_table {
    (
        $(#[$attribute:meta])*
        struct $table:ident -> $status:ty, or else $missing:expr;
        $($name:ident $(or $older:ident)? ($($argument:ident: $type:ty),*);)*
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default)]
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> $status>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            /// The functions may be called only while `library` stays open.
            pub(crate) fn of(library: &libloading::Library) -> Self {
                Self {
                    $($name: [stringify!($name) $(, stringify!($older))?].into_iter().find_map(|name| {
                        // SAFETY: the field has the function's signature.
                        unsafe { library.get(name) }.ok().map(|symbol| *symbol)
                    }),)*
                }
            }

            $(pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> $status {
                const _: unsafe fn($($type),*) -> $status = sys::$name;
                // SAFETY: the caller keeps to the function's contract.
                self.$name.map_or($missing, |function| unsafe { function($($argument),*) })
            })*
        }
    };
}

pub(crate) use function_table;
