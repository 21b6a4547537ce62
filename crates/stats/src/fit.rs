//! A straight line through points, which splits a time into a fixed and a per-sample cost.

/// `y = intercept + slope * x`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Line {
    /// The value at zero.
    pub intercept: f64,
    /// The rise per unit.
    pub slope: f64,
}

impl Line {
    /// The least-squares line through `(x, y)` points; `None` unless two of them differ in `x`.
    pub fn fit(points: &[(f64, f64)]) -> Option<Self> {
        let mean = |of: &dyn Fn(f64, f64) -> f64| {
            points.iter().map(|&(x, y)| of(x, y)).sum::<f64>() / points.len() as f64
        };
        let (mean_x, mean_y) = (mean(&|x, _| x), mean(&|_, y| y));
        let slope = mean(&|x, y| (x - mean_x) * (y - mean_y)) / mean(&|x, _| (x - mean_x).powi(2));
        slope.is_finite().then_some(Self { intercept: mean_y - slope * mean_x, slope })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_needs_two_distinct_points() {
        assert_eq!(Line::fit(&[(1.0, 5.0), (3.0, 9.0)]), Some(Line { intercept: 3.0, slope: 2.0 }));
        assert_eq!(Line::fit(&[(1.0, 5.0), (1.0, 9.0)]), None);
        assert_eq!(Line::fit(&[]), None);
    }
}
