//! Results as an SVG chart: a panel for each unit and one for the collectives, with a line for each test.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::catalogue::{Quantity, Test};
use super::report::{Report, Row};
use crate::units::size_label;

const PANEL: (u32, u32) = (520, 400);
const FONT: &str = "sans-serif";

/// Each kind of operation keeps its colour in every panel; colour-blind readers can tell them apart.
fn colour(test: Test) -> RGBColor {
    use Test::*;
    match test {
        PutLatency | PutRate | PutBandwidth | Allreduce => RGBColor(0, 114, 178),
        GetLatency | GetBandwidth | Broadcast => RGBColor(213, 94, 0),
        AtomicLatency | AtomicStream | Accumulate | Allgather => RGBColor(0, 158, 115),
        MessageLatency | MessageBandwidth | Alltoall => RGBColor(204, 121, 167),
        StridedPut | PutStream | Agree => RGBColor(86, 180, 233),
        StridedGet | Barrier => RGBColor(230, 159, 0),
        DatagramLatency | DatagramRate | Shrink => RGBColor(0, 0, 0),
    }
}

pub(super) fn svg(report: &Report) -> Result<String> {
    let place = |rows: &&[Row]| (rows[0].test.is_collective(), rows[0].test.quantity());
    let mut series: Vec<&[Row]> = report.series().collect();
    series.sort_by_key(place);
    let panels: Vec<_> = series.chunk_by(|a, b| place(a) == place(b)).collect();
    let mut svg = String::new();
    {
        let size = (PANEL.0 * panels.len() as u32, PANEL.1);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let title = format!("Photon on {}: medians between {} ranks", report.backend, report.ranks);
        let areas = page.titled(&title, (FONT, 22))?.split_evenly((1, panels.len()));
        for (area, lines) in areas.iter().zip(panels) {
            panel(area, lines)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// The label of 2 to the `power`; none between the powers of two.
fn size_at(power: f64) -> String {
    let whole = power.round();
    if (power - whole).abs() < 1e-6 { size_label(1 << whole as u32) } else { String::new() }
}

fn panel(area: &DrawingArea<SVGBackend, Shift>, lines: &[&[Row]]) -> Result<()> {
    // A barrier has no size, and is drawn at the least one.
    let point = |row: &Row| ((row.bytes.max(8) as f64).log2(), row.median);
    let points = || lines.iter().copied().flatten().map(point);
    let span = |(least, most): (f64, f64), value: f64| (least.min(value), most.max(value));
    let (left, right) = points().map(|(x, _)| x).fold((f64::MAX, 0.0), span);
    let (low, high) = points().map(|(_, y)| y).fold((f64::MAX, 0.0), span);
    // Whole decades, with room above for the legend.
    let decades = 10f64.powf(low.log10().floor())..10f64.powf((high * 1.5).log10().ceil());
    let first = &lines[0][0];

    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(left - 0.5..right + 0.5, decades.log_scale())?;
    chart
        .configure_mesh()
        .x_labels(10)
        .x_max_light_lines(0)
        .x_label_formatter(&|&power| size_at(power))
        .y_label_formatter(&|y| format!("{}", *y as f32))
        .x_desc("size")
        .y_desc(format!("{} ({})", first.test.quantity().name(), first.unit))
        .label_style((FONT, 14))
        .axis_desc_style((FONT, 16))
        .bold_line_style(BLACK.mix(0.15))
        .light_line_style(BLACK.mix(0.04))
        .draw()?;
    for rows in lines {
        let style = colour(rows[0].test).filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(rows.iter().map(point), style).point_size(3))?
            .label(rows[0].test.to_string())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let falling = first.test.quantity() == Quantity::Rate;
    chart
        .configure_series_labels()
        .position(if falling {
            SeriesLabelPosition::UpperRight
        } else {
            SeriesLabelPosition::UpperLeft
        })
        .label_font((FONT, 14))
        .background_style(WHITE.mix(0.85))
        .draw()?;
    Ok(())
}
