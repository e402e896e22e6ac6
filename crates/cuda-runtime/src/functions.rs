//! Functions of a library that is loaded at run time.

macro_rules! functions {
    ($($name:ident($($kind:ty),*);)*) => {
        /// Each returns a status.
        #[derive(Debug)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($kind),*) -> i32,)*
            _library: Library,
        }

        impl Functions {
            /// # Safety
            /// `library` must be the one that these belong to.
            pub unsafe fn load(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are the header's, and the library stays loaded beside them.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }?,)* _library: library })
            }
        }
    };
}

pub(crate) use functions;
